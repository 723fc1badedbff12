"""The stops of one reply."""

from dataclasses import dataclass

from turnstile.stops.patterns import Pattern

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 128


@dataclass(frozen=True, slots=True)
class Stops:
    """What a caller asked to stop on: validated, in order of precedence, with no empty entry."""

    texts: tuple[str, ...] = ()
    patterns: tuple[Pattern, ...] = ()
    ids: tuple[int, ...] = ()
    include: bool = False
    """Whether the stop that fires stays in the reply."""
    in_reasoning: bool = False

    def __bool__(self) -> bool:
        return bool(self.texts or self.patterns or self.ids)


@dataclass(frozen=True, slots=True)
class EndOfTurn:
    """How the model itself ends a reply: with a token, or with text that it has to spell out."""

    ids: frozenset[int] = frozenset()
    texts: tuple[str, ...] = ()
