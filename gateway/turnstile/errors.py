"""The errors with which Turnstile refuses to start, or refuses a request."""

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
        """The `code` in the error's body: the status, as in vLLM, unless OpenAI's clients expect a name."""
        return self._code or self.status.value


class NotFound(Refusal):
    """The object does not exist, or it belongs to another owner. A caller cannot tell which."""

    def __init__(self, what: str, field: str | None = None, *, code: str | None = None) -> None:
        super().__init__(f"There is no such {what}.", field, HTTPStatus.NOT_FOUND, code=code)


class Unavailable(Refusal):
    """A temporary fault. The client may retry, here or on another replica."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=HTTPStatus.SERVICE_UNAVAILABLE)


class StoreFull(Unavailable):
    """The store has no room for a write. No part of the write was made."""

    def __init__(self) -> None:
        super().__init__("The conversation store is full, so nothing new can be stored.")


class Forbidden(Unavailable):
    """The account with which we connect to the store lacks a permission."""


class Unsettled(Unavailable):
    """The store did not answer a write, so the write may or may not have been made."""

    def __init__(self, message: str = "The conversation store is unavailable; try again shortly.") -> None:
        super().__init__(message)


class OutcomeUnknown(Unsettled):
    """The unanswered write held what the request was to store, so a retry could store that twice."""

    def __init__(self) -> None:
        super().__init__(
            "The conversation store is unavailable, and did not say whether it has stored this request; "
            "check that before you send it again."
        )


class ServerError(Refusal):
    """An error in the server itself, answered with a 500. The details are in the log."""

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
