"""Stop patterns: Python's regular expression syntax, run as an automaton with no cycle.

A stream needs three things that no backtracking engine gives together: the match that ends first,
the earliest text that could still become a match, and a cost per character that is known before
the request is accepted. So `re` only parses, and its tree is unrolled into an `Automaton`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]  # `re` has no public way to a pattern's tree.
from typing import Any

from turnstile.stops.automaton import Automaton, State
from turnstile.stops.scanner import Hit

MAX_COST = 2048
"""Steps per character of the reply, at worst, for all the patterns of a request together."""
MAX_MATCH_LENGTH = 1024

_ANCHOR_COST = 3
_ANCHOR_FLAGS = int(re.ASCII | re.MULTILINE)
_CLASS_COST = 8
_NESTING = ("SUBPATTERN", "BRANCH", "MAX_REPEAT", "MIN_REPEAT")

_ClassItems = Sequence[tuple[Any, Any]]

_CATEGORIES = {
    "CATEGORY_DIGIT": r"\d",
    "CATEGORY_NOT_DIGIT": r"\D",
    "CATEGORY_SPACE": r"\s",
    "CATEGORY_NOT_SPACE": r"\S",
    "CATEGORY_WORD": r"\w",
    "CATEGORY_NOT_WORD": r"\W",
}


class PatternError(ValueError):
    """The message completes the sentence "This pattern ..."."""


class Pattern:
    """A compiled stop pattern. Raises `PatternError` unless its length and its cost are bounded."""

    def __init__(self, source: str, budget: int = MAX_COST) -> None:
        self.source = source
        self.cost = 0
        self._budget = budget
        self._classes: dict[tuple[_ClassItems, bool, int], Callable[[str], bool]] = {}
        self._states = [State()]
        """Every state, in reverse order. The first is the end of a match."""
        try:
            tree = _parser.parse(source)
            shortest, longest = tree.getwidth()
            if shortest == 0:
                raise PatternError("can match without taking any text")
            if longest > MAX_MATCH_LENGTH:
                raise PatternError(
                    f"can match more than {MAX_MATCH_LENGTH} characters; "
                    "write a bound such as {1,20} in place of * and +"
                )
            self.entry = self._sequence(tree, tree.state.flags, (self._states[0],))
        except PatternError:
            raise
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise PatternError(f"is not a valid regular expression: {error}") from None

    def _sequence(self, nodes: Any, flags: int, then: tuple[State, ...]) -> tuple[State, ...]:
        """The states that start `nodes`. Built from the end, so that each state knows what follows it."""
        # Groups and repeats have no state of their own. They are charged anyway, so that the budget also
        # bounds the work of unrolling them.
        self._charge(sum(op.name in _NESTING for op, _ in nodes) if nodes else 1)
        for op, argument in reversed(nodes):
            then = self._node(op.name, argument, flags, then)
        return then

    def _node(self, op: str, argument: Any, flags: int, then: tuple[State, ...]) -> tuple[State, ...]:
        match op:
            case "SUBPATTERN":
                _, flags_on, flags_off, body = argument
                return self._sequence(body, (flags | flags_on) & ~flags_off, then)
            case "BRANCH":
                return self._union(self._sequence(body, flags, then) for body in argument[1])
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = argument
                entry = then
                for copy in range(most, 0, -1):
                    entry = self._sequence(body, flags, entry)
                    if copy > least:
                        entry = self._union((entry, then))
                return entry
            case "AT":
                if self._states[0] in then or argument.name.startswith("AT_END"):
                    raise PatternError("depends on text after its match; end it with the character you mean")
                self._charge(len(then) + _ANCHOR_COST)
                return self._add(State(then, holds=_anchor(argument.name, flags & _ANCHOR_FLAGS)))
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                self._charge(len(then))
                return self._add(State(then, accepts=self._character(op, argument, flags)))
        raise PatternError(
            "uses a look-around, a back-reference or an atomic group, which have no fixed cost"
        )

    def _character(self, op: str, argument: Any, flags: int) -> Callable[[str], object]:
        if op == "ANY":
            return bool if flags & re.DOTALL else "\n".__ne__
        if op == "LITERAL" and not flags & re.IGNORECASE:
            return chr(argument).__eq__
        items = tuple(argument) if op == "IN" else ((_parser.LITERAL, argument),)
        key = items, op == "NOT_LITERAL" or items[0][0].name == "NEGATE", flags
        # A class remembers its answers, so however many states share it, a character pays for it once.
        if key not in self._classes:
            self._charge(_CLASS_COST + len(items))
            self._classes[key] = _character_class(*key)
        return self._classes[key]

    def _add(self, state: State) -> tuple[State]:
        self._states.append(state)
        return (state,)

    def _union(self, entries: Iterable[tuple[State, ...]]) -> tuple[State, ...]:
        return tuple(dict.fromkeys(state for entry in entries for state in entry))

    def _charge(self, steps: int) -> None:
        self.cost += steps
        if self.cost > self._budget:
            raise PatternError(
                f"takes the request's patterns past {MAX_COST} steps a character; use smaller repeat counts"
            )


_compiled = lru_cache(maxsize=128)(Pattern)
"""A client sends the same patterns with every request, and the largest take milliseconds to compile."""


def compile_all(sources: Iterable[str]) -> tuple[Pattern, ...]:
    """Compile patterns that share one budget."""
    patterns: list[Pattern] = []
    for source in sources:
        patterns.append(_compiled(source, MAX_COST - sum(pattern.cost for pattern in patterns)))
    return tuple(patterns)


@cache
def _anchor(name: str, flags: int) -> Callable[[str, str], bool]:
    """The test for an anchor. Equal anchors share one function, so it runs once a character for them all."""
    if name.endswith("BOUNDARY"):
        word = re.compile(r"\w", flags & re.ASCII).match
        wanted = name == "AT_BOUNDARY"
        return lambda before, after: (bool(word(before)) != bool(word(after))) == wanted
    starts = ("", "\n") if name == "AT_BEGINNING" and flags & re.MULTILINE else ("",)
    return lambda before, _: before in starts


def _character_class(items: _ClassItems, negated: bool, flags: int) -> Callable[[str], bool]:
    # The ranges are not given to `re.compile`, which takes milliseconds for each wide one.
    ranges = [(chr(code), chr(code)) for op, code in items if op.name == "LITERAL"]
    ranges += [(chr(span[0]), chr(span[1])) for op, span in items if op.name == "RANGE"]
    categories = {_CATEGORIES[category.name] for op, category in items if op.name == "CATEGORY"}
    if negated and any(category.swapcase() in categories for category in categories):
        raise PatternError("holds a class that no character is in")
    in_category = re.compile("|".join(sorted(categories)) or "(?!)", flags & re.ASCII).match

    @lru_cache(maxsize=64)
    def accepts(char: str) -> bool:
        any_case = flags & re.IGNORECASE and (char.isascii() or not flags & re.ASCII)
        for form in (char, char.lower(), char.upper()) if any_case else (char,):
            for low, high in ranges:
                if low <= form <= high and len(form) == 1:
                    return not negated
        return bool(in_category(char)) != negated

    return accepts


@lru_cache(maxsize=16)
def _automaton_of(patterns: tuple[Pattern, ...]) -> Automaton:
    """The automaton for these patterns. All replies that have the same patterns share it."""
    return Automaton(
        [state for pattern in patterns for state in reversed(pattern._states)],
        [state for pattern in patterns for state in pattern.entry],
        [pattern._states[0] for pattern in patterns],
    )


class PatternScanner:
    """A `Scanner` that follows every match in progress at once. `ranks` must be sorted by rank."""

    def __init__(self, ranks: Mapping[Pattern, int]) -> None:
        self._ranks = list(ranks.values())
        self._automaton = _automaton_of(tuple(ranks))
        self._ages = self._automaton.start
        self._recent = ""
        self.pending: int | None = None

    def scan(self, piece: str, offsets: Sequence[int], armed: bool) -> Hit | None:
        automaton, before = self._automaton, self._recent[-1:]
        self._recent = self._recent[-MAX_MATCH_LENGTH:] + piece
        if not piece or (self.pending is None and not any(map(automaton.can_begin, piece))):
            return None
        for consumed, (char, offset) in enumerate(zip(piece, offsets, strict=True), 1):
            self._ages, before = automaton.step(self._ages, before, char), char
            if (match := automaton.match(self._ages)) and armed:
                (first, length), end = match, len(self._recent) - len(piece) + consumed
                return Hit(
                    consumed, self._ranks[first], offset + 1 - length, self._recent[end - length : end]
                )
        oldest = int(self._ages[self._ages.argmax()])  # Several times as fast as `max` on a small array.
        self.pending = offset + 1 - oldest if oldest else None
        return None

    def skip(self, piece: str) -> None:
        self._recent, self._ages, self.pending = "", self._automaton.start, None
