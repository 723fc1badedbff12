"""Why a reply ended."""

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    END_OF_TURN = "end_of_turn"
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"

    DISCONNECT = "disconnect"
    STALLED = "stalled"
    CANCELLED = "cancelled"
    DEADLINE = "deadline"
    LOOP = "repetition_detected"
    SHUTDOWN = "shutdown"
    ABORT = "abort"
    """vLLM itself aborted the request, as it does when a trainer pauses it to update the weights."""


ABORTS = frozenset(Cause) - {Cause.END_OF_TURN, Cause.STOP, Cause.LENGTH, Cause.ERROR}


@dataclass(frozen=True, slots=True)
class Ending:
    cause: Cause
    stop: str | int | None = None
    """The caller's stop that fired: a string, the text that a pattern matched, or a token id."""

    @property
    def stop_reason(self) -> str | int | None:
        """What the client is told."""
        return self.cause.value if self.cause in ABORTS else self.stop
