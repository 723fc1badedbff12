"""Running stop patterns, at a cost for each character that does not depend on the text.

A pattern is a graph of states with no cycle. Many matches can be in progress at once, so a scanner keeps an
*age* for every state: the length so far of the earliest match that has reached it. Each character moves all
the ages along the graph's edges, in one operation on arrays. Where several edges lead to one state, the
greatest age wins.

Caching each set of active states, as a lazy DFA does, would be quicker for most patterns. But a pattern such
as `[a-m].{1000}!` never meets the same set twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Ages = NDArray[np.int16]
"""The age of each state. It is negative for a state that no match has reached."""

_DEAD = -(2**14)
"""The age of a state that no match has reached.

Twice this value still fits in an `int16`, and no match is long enough to raise it to 0.
"""
_EDGES_PER_PASS = 1024
_CHARACTERS_REMEMBERED = 512


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """A state of a pattern, which leads to the states in `then`.

    An ordinary state consumes a character that it `accepts`. An anchor, such as `^`, consumes none: a match
    passes it if it `holds` between the previous character and the next. A state with neither is the end of a
    pattern.
    """

    then: tuple["State", ...] = ()
    accepts: Callable[[str], object] | None = None
    holds: Callable[[str, str], bool] | None = None


class _Edges(NamedTuple):
    sources: NDArray[np.intp]
    targets: NDArray[np.intp]

    @classmethod
    def of(cls, pairs: Iterable[tuple[int, int]]) -> "_Edges":
        return cls(*np.array(list(pairs), np.intp).reshape(-1, 2).T.copy())


class Automaton:
    """Several patterns, run together. In `states`, each state must come before all those that it leads to."""

    def __init__(self, states: Sequence[State], entries: Sequence[State], ends: Sequence[State]) -> None:
        self._number = number = {state: at for at, state in enumerate(states)}
        self._ends = np.array([number[end] for end in ends])
        self._anchors = [state for state in states if state.holds]
        self._conditions = list(dict.fromkeys(state.holds for state in self._anchors if state.holds))
        tests = {test: at for at, test in enumerate(dict.fromkeys(state.accepts for state in states))}
        self._tests, self._test_of = list(tests), np.array([tests[state.accepts] for state in states])

        # The ages have one extra slot at the end, which is reached whenever the end of any pattern is. So
        # `match` usually has to read only that slot.
        edges = [(at, number[to]) for at, state in enumerate(states) if state.accepts for to in state.then]
        self._edges = _Edges.of([*edges, *((at, len(states)) for at, to in edges if not states[to].then)])
        self.start: _Ages = np.full(len(states) + 1, _DEAD, np.int16)
        """The ages when no match is in progress, and one can begin."""
        self.start[[number[entry] for entry in entries]] = 0

        first = set(entries)
        for anchor in self._anchors:
            first.update(anchor.then if anchor in first else ())
        openers = {state.accepts for state in first if state.accepts}
        self.can_begin = lru_cache(_CHARACTERS_REMEMBERED)(lambda char: any(test(char) for test in openers))
        """Whether some match may have this as its first character."""

        self._gains = lru_cache(_CHARACTERS_REMEMBERED)(self._gains_by)
        self._passes: dict[tuple[bool, ...], list[_Edges]] = {}

    def step(self, ages: _Ages, before: str, char: str) -> _Ages:
        """The ages after `char`, which follows `before`. `ages` stays as it is."""
        if self._anchors:
            ages = ages.copy()
            for sources, targets in self._through_anchors(before, char):
                np.maximum.at(ages, targets, ages.take(sources))
        advanced, (sources, targets) = self.start.copy(), self._edges
        np.maximum.at(advanced, targets, (ages[:-1] + self._gains(char)).take(sources))
        return advanced

    def match(self, ages: _Ages) -> tuple[int, int] | None:
        """The index of the first pattern that has just matched, and the length of its match.

        It clears every completed match from `ages`, so that each is reported only once.
        """
        if ages[-1] < 0:
            return None
        lengths = ages[self._ends]
        ages[self._ends] = ages[-1] = _DEAD
        first = int(np.argmax(lengths > 0))
        return first, int(lengths[first])

    def _gains_by(self, char: str) -> _Ages:
        """What this character adds to the age of each state: 1 if the state accepts it, and else `_DEAD`."""
        gains = [1 if test and test(char) else _DEAD for test in self._tests]
        return np.array(gains, np.int16).take(self._test_of)

    def _through_anchors(self, before: str, after: str) -> list[_Edges]:
        """The edges through the anchors that hold between these two characters, as passes to run in order."""
        truths = tuple([holds(before, after) for holds in self._conditions])
        if (passes := self._passes.get(truths)) is None:
            holding = [anchor for anchor in self._anchors if anchor.holds and anchor.holds(before, after)]
            passes = self._passes[truths] = list(self._passes_through(holding))
        return passes

    def _passes_through(self, anchors: Iterable[State]) -> Iterator[_Edges]:
        """Edges from each anchor to every state that it reaches, directly or through other `anchors`.

        To cross a long chain of anchors in a single pass would take an edge for every pair of them. So the
        edges are divided into passes of bounded size, which must be run in order.
        """
        origins: dict[int, set[int]] = {}
        size = 0
        for anchor in anchors:
            at = self._number[anchor]
            if size + len(origins.get(at, ())) * len(anchor.then) > _EDGES_PER_PASS:
                yield _edges_from(origins)
                origins, size = {}, 0
            own = {at, *origins.pop(at, ())}
            size += len(own) * (len(anchor.then) - 1) + 1
            for following in anchor.then:
                origins.setdefault(self._number[following], set()).update(own)
        if origins:
            yield _edges_from(origins)


def _edges_from(origins: dict[int, set[int]]) -> _Edges:
    return _Edges.of((source, target) for target, sources in origins.items() for source in sources)
