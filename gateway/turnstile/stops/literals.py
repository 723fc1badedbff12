"""Finding stop strings in a text that arrives in pieces."""

from collections.abc import Mapping, Sequence

from turnstile.stops.scanner import Hit


class LiteralScanner:
    """A `Scanner` for stop strings. `ranks` gives the precedence of each.

    It keeps only the longest suffix of the text that some stop begins with, which is nearly always empty. The
    stops are indexed by their first and last characters. They are not compiled to an automaton, because for a
    request with long stops, building one would cost more than scanning the whole reply.
    """

    def __init__(self, ranks: Mapping[str, int]) -> None:
        self._ranks = ranks
        self._by_first: dict[str, list[str]] = {}
        self._by_last: dict[str, list[str]] = {}
        for stop in sorted(ranks, key=ranks.__getitem__):
            self._by_first.setdefault(stop[0], []).append(stop)
            self._by_last.setdefault(stop[-1], []).append(stop)
        self._openings = frozenset(self._by_first)
        self._tail = ""
        self._offsets: list[int] = []

    @property
    def pending(self) -> int | None:
        return self._offsets[0] if self._tail else None

    def scan(self, piece: str, offsets: Sequence[int], armed: bool) -> Hit | None:
        if not self._tail and self._openings.isdisjoint(piece):
            return None
        known, text = len(self._tail), self._tail + piece
        self._offsets += offsets
        if armed:
            for end, char in enumerate(piece, known + 1):
                for stop in self._by_last.get(char, ()):
                    if text.endswith(stop, 0, end):
                        return Hit(end - known, self._ranks[stop], self._offsets[end - len(stop)], stop)
        start = self._first_open(text)
        self._tail = text[start:]
        del self._offsets[:start]
        return None

    def skip(self, piece: str) -> None:
        self._tail = ""
        self._offsets.clear()

    def _first_open(self, text: str) -> int:
        """The offset of the longest suffix of `text` that is the start of a stop, but not all of it."""
        for start, char in enumerate(text):
            if char in self._openings:
                rest = text[start:]
                for stop in self._by_first[char]:
                    if stop.startswith(rest) and stop != rest:
                        return start
        return len(text)
