"""The turns of a trajectory. Each is one prompt and one reply, numbered in the order of their recording.

A turn points at up to two earlier ones, for different reasons:

- Its *parent* is the turn whose sampled ids its prompt was built from. Only those ids count as sampled in a
  rollout. A prompt that was tokenized afresh has no parent, even if it comes to the same ids.
- Its prompt is stored as a `Segment` of whichever turn it has most in common with. That saves room where
  siblings share a prompt, or a clock in the instructions makes a root of every turn, and means nothing else.
"""

import math
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from turnstile.history.notes import Note
from turnstile.sessions.notebook import StoredNote
from turnstile.sessions.segments import Segment, shared_length
from turnstile.sessions.stores import Place

_RECENT = 4
"""A new prompt is compared with its parent, and with so many of the last turns."""
_FEW = 64
"""A saving of so few ids is not worth the reading of another turn's."""
_LEAST_LOGPROB = -9999.0
"""As vLLM reports minus infinity, which JSON cannot hold."""
_FOOTPRINT = 2048
"""About the bytes that a turn takes in memory besides its ids."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a trainer is told of a turn."""

    id: str | None
    choice: int
    finish_reason: str
    stop_reason: str | int | None
    history_fallback: str | None


@dataclass(frozen=True, slots=True)
class Output:
    """A reply's tokens. One that was put there and not sampled has 0 in the mask, and NaN for its logprob."""

    ids: "array[int]"
    logprobs: "array[float]"
    mask: bytes

    @classmethod
    def of(cls, ids: Sequence[int], logprobs: Sequence[float | None]) -> "Output":
        """A token whose logprob is None was not sampled."""
        bounded = [math.nan if value is None else max(_LEAST_LOGPROB, value) for value in logprobs]
        return cls(array("I", ids), array("f", bounded), bytes(value is not None for value in logprobs))

    def encode(self) -> bytes:
        return struct.pack(f"<{len(self.ids)}I{len(self.ids)}f", *self.ids, *self.logprobs) + self.mask

    @classmethod
    def decode(cls, stored: bytes) -> "Output":
        count = len(stored) // 9
        ids, logprobs = (
            struct.unpack_from(f"<{count}I", stored),
            struct.unpack_from(f"<{count}f", stored, 4 * count),
        )
        return cls(array("I", ids), array("f", logprobs), stored[8 * count :])


@dataclass(frozen=True, slots=True)
class Parent:
    number: int
    stayed: int
    """How many of its ids, prompt and reply, the child's prompt begins with."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """A turn that is about to join the tree."""

    outcome: Outcome
    prompt: Sequence[int]
    output: Output
    built_on: Parent | None = None
    """What the history policy took of an earlier turn."""
    note: StoredNote | None = None


@dataclass(frozen=True, slots=True)
class Node:
    outcome: Outcome
    parent: Parent | None
    start: int
    """The length of its prompt."""
    prompt: Segment
    output: Output
    note: StoredNote | None


class Tree:
    """It only grows, so a thread may read it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.notes: dict[str, list[tuple[int, Note]]] = {}
        """Under each key, with the numbers of their turns."""
        self.footprint = _FOOTPRINT
        self._latest = -1, array("I")
        """The last result of `ids`, which the next most often builds on."""

    def add(self, node: Node) -> None:
        if node.note:
            self.notes.setdefault(node.note.key, []).append((len(self.nodes), node.note.note))
        self.nodes.append(node)
        # The ids count twice, for `_latest`.
        self.footprint += _FOOTPRINT + 8 * len(node.prompt.ids) + 13 * len(node.output.ids)

    def ids(self, number: int) -> "array[int]":
        """A turn's prompt, and then its reply."""
        (known, ids), chain, at = self._latest, list[Node](), number
        while at not in (known, -1):
            chain.append(self.nodes[at])
            at = _number(chain[-1].prompt.parent)
        ids = ids[:] if at == known else array("I")
        for node in reversed(chain):
            ids = node.prompt.after(ids)
            ids += node.output.ids
        self._latest = number, ids[:]
        return ids

    def node_for(self, sampling: Sampling) -> Node:
        prompt = array("I", sampling.prompt)
        parent = sampling.built_on and self._verified(sampling.built_on, prompt)
        segment = self._segment(prompt, parent)
        return Node(sampling.outcome, parent, len(prompt), segment, sampling.output, sampling.note)

    def _verified(self, built_on: Parent, prompt: "array[int]") -> Parent | None:
        """By what the engine was really given. vLLM may have cut the prompt, or a request brought its own."""
        ids = self.ids(built_on.number)
        shared = shared_length(memoryview(ids), memoryview(prompt))
        if shared == len(ids):
            # The policy leaves the end of a turn to the template, which has written what the model did.
            return Parent(built_on.number, shared)
        return built_on if shared >= built_on.stayed else None

    def _segment(self, prompt: "array[int]", parent: Parent | None) -> Segment:
        best = Segment(None, 0, prompt)
        if parent:
            best = Segment(_place(parent.number), parent.stayed, prompt[parent.stayed :])
        for number in reversed(range(len(self.nodes))[-_RECENT:]):
            if len(best.ids) <= _FEW:
                break
            ids = self.ids(number)
            shared = shared_length(memoryview(ids), memoryview(prompt))
            candidates = [Segment(_place(number), shared, prompt[shared:])]
            if not parent and len(prompt) - shared > _FEW:
                candidates.append(Segment.patch(_place(number), ids, prompt))
            if _cost(least := min(candidates, key=_cost)) + _FEW < _cost(best):
                best = least
        return best


def _cost(segment: Segment) -> int:
    return len(segment.ids) + 4 * len(segment.runs)


def _place(number: int) -> Place:
    """In the trajectory's own folder, whatever that is called."""
    return "", str(number)


def _number(place: Place | None) -> int:
    return int(place[1]) if place else -1
