"""How a command fails."""


class Failure(Exception):
    """The command cannot go on. The message is one sentence that names the cause."""


def sentence(message: object) -> str:
    """The first line of another program's message, with a full stop."""
    line = str(message).strip().partition("\n")[0].rstrip(": ") or type(message).__name__
    return line if line.endswith((".", "?", "?)")) else f"{line}."
