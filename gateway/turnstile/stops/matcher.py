"""The text of one reply, which ends at its first stop.

The rules:

- Of two stops, the one that ends first wins; then the one listed first. The caller's strings are
  listed before the caller's patterns, and both before the model's own markers.
- A stop that spells out a whole special token reads the reply with its special tokens spelled out.
  Every other stop ignores a hidden special token, and cannot match in or across one that is shown.
- The caller's stops do not apply to reasoning, unless they contain the marker that closes it.
- Text is released as soon as no stop that would hide it can still begin in it.
"""

from dataclasses import dataclass

from turnstile.stops.endings import Cause, Ending
from turnstile.stops.literals import LiteralScanner
from turnstile.stops.patterns import PatternScanner
from turnstile.stops.scanner import Hit, Scanner
from turnstile.stops.spec import EndOfTurn, Stops
from turnstile.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Match:
    ending: Ending
    text: str
    start: int
    end: int
    """`start` and `end` are offsets in the decoded reply, in which hidden special tokens take no room."""


@dataclass(frozen=True, slots=True)
class _Kind:
    """How a group of stops reads the reply."""

    sees_special: bool
    """Whether the stops are matched against the spellings of special tokens too."""
    waits: bool
    """Whether they skip the reasoning, and apply only to the answer."""
    holds_back: bool
    """Whether text that may be the start of one is withheld from the client."""


class Plan:
    """A request's stops, sorted once into the groups that each of its replies scans for."""

    def __init__(
        self, stops: Stops, end: EndOfTurn, vocabulary: Vocabulary, reasoning_end: str | None = None
    ) -> None:
        self.stops = stops
        self.end = end
        self.vocabulary = vocabulary
        self.first_marker_rank = len(stops.texts) + len(stops.patterns)
        self.patterns = {pattern: rank for rank, pattern in enumerate(stops.patterns, len(stops.texts))}
        self.literals: dict[_Kind, dict[str, int]] = {}
        end_tokens = [vocabulary.added[token] for token in end.ids if token in vocabulary.added]
        for rank, text in enumerate(stops.texts):
            special = vocabulary.holds_special(text) or any(token in text for token in end_tokens)
            waits = not (reasoning_end and reasoning_end in text)
            # A stop that is included in the reply hides no text, so it need not hold any back. The exception
            # is one with special tokens: decoding hides those, and we put them back when the stop fires.
            self._add(text, rank, _Kind(special, waits, holds_back=special or not stops.include))
        for rank, text in enumerate(end.texts, self.first_marker_rank):
            self._add(text, rank, _Kind(vocabulary.holds_special(text), waits=False, holds_back=True))

    def _add(self, text: str, rank: int, kind: _Kind) -> None:
        self.literals.setdefault(kind, {}).setdefault(text, rank)


class Matcher:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._scanners: list[tuple[_Kind, Scanner]] = [
            (kind, LiteralScanner(ranks)) for kind, ranks in plan.literals.items()
        ]
        if plan.patterns:
            kind = _Kind(sees_special=False, waits=True, holds_back=not plan.stops.include)
            self._scanners.append((kind, PatternScanner(plan.patterns)))
        self._unsent = ""
        self.length = 0
        """How many characters have been fed, without hidden special tokens."""

    def feed(
        self,
        piece: str,
        *,
        special: bool = False,
        hidden: bool = False,
        reasoning: bool = False,
        armed: bool = True,
    ) -> Match | None:
        """Add decoded text, or the spelling of one `special` token. Nothing may follow a match.

        A stop that completes in a piece that is not `armed` does not fire.
        """
        at = self.length
        if not hidden:
            self._unsent += piece
            self.length += len(piece)
        first: Hit | None = None
        for kind, scanner in self._scanners:
            if (reasoning and kind.waits) or (special and not kind.sees_special):
                if not hidden:
                    scanner.skip(piece)
                continue
            hit = scanner.scan(piece, [at] * len(piece) if hidden else range(at, self.length), armed)
            if hit and (first is None or hit < first):
                first = hit
        return self._end_at(first, at if hidden else at + first.consumed) if first else None

    def release(self, *, final: bool) -> str:
        """The text that can be sent now and has not been. With `final`, all that is left."""
        held = 0
        if not final:
            for kind, scanner in self._scanners:
                if kind.holds_back and (pending := scanner.pending) is not None:
                    held = max(held, self.length - pending)
        free = max(len(self._unsent) - held, 0)
        text, self._unsent = self._unsent[:free], self._unsent[free:]
        return text

    def _end_at(self, hit: Hit, end: int) -> Match:
        """End the unsent text before this stop, or after it if the caller asked to include it."""
        callers = hit.rank < self._plan.first_marker_rank
        start = hit.start - (self.length - len(self._unsent))
        if callers and self._plan.stops.include:
            # A negative start means that the stop's first characters have been sent already.
            self._unsent = self._unsent[:start] + hit.text if start >= 0 else hit.text[-start:]
        else:
            self._unsent = self._unsent[:start]
        self._scanners.clear()
        ending = Ending(Cause.STOP, hit.text) if callers else Ending(Cause.END_OF_TURN)
        return Match(ending, hit.text, hit.start, end)
