"""What the matcher asks of anything that searches a growing text."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Hit(NamedTuple):
    """A stop that was found. Hits sort by precedence: the one that ends first, then the one listed first."""

    consumed: int
    """How many characters of the latest piece it took to complete the stop."""
    rank: int
    start: int
    """The offset of the stop's first character."""
    text: str


class Scanner(Protocol):
    @property
    def pending(self) -> int | None:
        """The offset of the earliest character that could still become part of a stop."""

    def scan(self, piece: str, offsets: Sequence[int], armed: bool) -> Hit | None:
        """Take the next piece, whose characters stand at `offsets`. Only an `armed` scan reports a hit."""

    def skip(self, piece: str) -> None:
        """Pass over a piece that no stop may touch or span."""
