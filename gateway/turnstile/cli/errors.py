"""How a command fails."""


class Failure(Exception):
    """The command cannot go on. The message is one sentence that names the cause."""


class Refused(Failure):
    """A server answered with an error."""

    def __init__(self, message: str, status: int, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        """The server's own message. It may contain a secret, so match against it but never print it."""


def sentence(message: object) -> str:
    """The first line of another program's message, with a full stop."""
    line = str(message).strip().partition("\n")[0].rstrip(": ") or type(message).__name__
    return line if line.endswith((".", "?", "?)")) else f"{line}."
