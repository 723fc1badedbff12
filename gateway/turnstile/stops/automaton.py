"""Running stop patterns, at a cost for each character that does not depend on the text.

A pattern is a graph of states with no cycle. Many matches can be in progress at once, so a scanner keeps an
*age* for every state: how many characters the earliest match that has reached it has taken. A character moves
all the ages along the graph's edges in one operation on arrays, and the greatest wins wherever edges meet.

A cache of the sets of states would be quicker for most patterns, but `[a-m].{1000}!` never meets the same
set twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ages = NDArray[np.int16]
"""Negative for a state that no match has reached."""

_DEAD = -(2**14)
"""Two of these add up to no less than the type holds, and no match is long enough to bring one to 0."""
_EDGES_A_PASS = 1024
_CHARACTERS_REMEMBERED = 512


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """Takes a character that it `accepts`; an anchor takes none, and `holds` between two or does not."""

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
    """Several patterns as one. In `states`, each comes before all those that it leads to."""

    def __init__(self, states: Sequence[State], entries: Sequence[State], ends: Sequence[State]) -> None:
        self._number = number = {state: at for at, state in enumerate(states)}
        self._ends = np.array([number[end] for end in ends])
        self._anchors = [state for state in states if state.holds]
        self._conditions = list(dict.fromkeys(state.holds for state in self._anchors if state.holds))
        tests = {test: at for at, test in enumerate(dict.fromkeys(state.accepts for state in states))}
        self._tests, self._test_of = list(tests), np.array([tests[state.accepts] for state in states])

        # One more place, after all the states, is reached with any of the ends.
        edges = [(at, number[to]) for at, state in enumerate(states) if state.accepts for to in state.then]
        self._edges = _Edges.of([*edges, *((at, len(states)) for at, to in edges if not states[to].then)])
        self.start: Ages = np.full(len(states) + 1, _DEAD, np.int16)
        """No match is in progress, and one can begin."""
        self.start[[number[entry] for entry in entries]] = 0

        first = set(entries)
        for anchor in self._anchors:
            first.update(anchor.then if anchor in first else ())
        openers = {state.accepts for state in first if state.accepts}
        self.can_begin = lru_cache(_CHARACTERS_REMEMBERED)(lambda char: any(test(char) for test in openers))
        """Whether some match may have this as its first character."""

        self._gains = lru_cache(_CHARACTERS_REMEMBERED)(self._gains_by)
        self._passes: dict[tuple[bool, ...], list[_Edges]] = {}

    def step(self, ages: Ages, before: str, char: str) -> Ages:
        """The ages after `char`, which follows `before`. `ages` stays as it is."""
        if self._anchors:
            ages = ages.copy()
            for sources, targets in self._through_anchors(before, char):
                np.maximum.at(ages, targets, ages.take(sources))
        advanced, (sources, targets) = self.start.copy(), self._edges
        np.maximum.at(advanced, targets, (ages[:-1] + self._gains(char)).take(sources))
        return advanced

    def match(self, ages: Ages) -> tuple[int, int] | None:
        """The first of the patterns that has just matched, and the length of its match. It forgets them."""
        if ages[-1] < 0:
            return None
        lengths = ages[self._ends]
        ages[self._ends] = ages[-1] = _DEAD
        first = int(np.argmax(lengths > 0))
        return first, int(lengths[first])

    def _gains_by(self, char: str) -> Ages:
        """For each state, 1 if it takes this character."""
        gains = [1 if test and test(char) else _DEAD for test in self._tests]
        return np.array(gains, np.int16).take(self._test_of)

    def _through_anchors(self, before: str, after: str) -> list[_Edges]:
        truths = tuple([holds(before, after) for holds in self._conditions])
        if (passes := self._passes.get(truths)) is None:
            holding = [anchor for anchor in self._anchors if anchor.holds and anchor.holds(before, after)]
            passes = self._passes[truths] = list(self._shortcuts(holding))
        return passes

    def _shortcuts(self, anchors: Iterable[State]) -> Iterator[_Edges]:
        """Edges from each anchor to all that follows it through other anchors, to be taken in order.

        A single pass over a long chain of anchors would need an edge for every pair of them.
        """
        origins: dict[int, set[int]] = {}
        size = 0
        for anchor in anchors:
            at = self._number[anchor]
            if size + len(origins.get(at, ())) * len(anchor.then) > _EDGES_A_PASS:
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
