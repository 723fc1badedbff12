"""The ways in which Turnstile says no."""

from http import HTTPStatus


class StartError(Exception):
    """The server must not come up. The message is one sentence that names the cause."""


class Refusal(ValueError):
    """A request that will not be served; `field` names the part of it that is at fault."""

    def __init__(
        self,
        message: str,
        field: str | None = None,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        *,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.field = field
        self.status = status
        self._code = code

    @property
    def code(self) -> int | str:
        """vLLM repeats the status here, and so do we, unless OpenAI's clients look for a name."""
        return self._code or self.status.value


class NotFound(Refusal):
    """Also the answer for what belongs to another owner."""

    def __init__(self, what: str, field: str | None = None, *, code: str | None = None) -> None:
        super().__init__(f"There is no such {what}.", field, HTTPStatus.NOT_FOUND, code=code)


class Unavailable(Refusal):
    """Worth retrying, here or on another replica."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=HTTPStatus.SERVICE_UNAVAILABLE)


class StoreFull(Unavailable):
    """The store has no room for a write, and has made none of it."""

    def __init__(self) -> None:
        super().__init__("The conversation store is full, so nothing new can be stored.")


class Forbidden(Unavailable):
    """The store's user lacks a right."""


class Unsettled(Unavailable):
    """A write got no answer, so it may have been made."""

    def __init__(self, message: str = "The conversation store is unavailable; try again shortly.") -> None:
        super().__init__(message)


class OutcomeUnknown(Unsettled):
    """That write held what the request was to store. Sending the request again could store it twice."""

    def __init__(self) -> None:
        super().__init__(
            "The conversation store is unavailable, and did not say whether it has stored this; "
            "look before you send it again."
        )


class Failure(Refusal):
    """The server's own fault. The log says what it was."""

    def __init__(self, message: str = "The server failed while it ran this response.") -> None:
        super().__init__(message, status=HTTPStatus.INTERNAL_SERVER_ERROR)


class ContextFull(Refusal):
    def __init__(self, context: int, tokens: int, *, exact: bool = True) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens, but the prompt has "
            f"{'' if exact else 'at least '}{tokens} tokens, which leaves no room for a reply.",
            "input_tokens",
            code="context_length_exceeded",
        )
