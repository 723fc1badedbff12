"""The two ways in which Turnstile says no."""

from http import HTTPStatus


class StartError(Exception):
    """The server must not come up. The message is one sentence that names the cause."""


class Refusal(Exception):
    """A request that will not be served; `field` names the part of it that is at fault."""

    def __init__(
        self, message: str, field: str | None = None, status: HTTPStatus = HTTPStatus.BAD_REQUEST
    ) -> None:
        super().__init__(message)
        self.field = field
        self.status = status
