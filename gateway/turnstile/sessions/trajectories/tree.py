"""The turns of a trajectory. Each is one prompt and one reply, numbered in the order of their recording.

A turn points at up to two earlier ones, for different reasons:

- Its *parent* is the turn whose sampled ids its prompt was built from. Only those ids count as sampled in a
  rollout. A prompt that was tokenized afresh has no parent, even if it comes to the same ids.
- Its prompt is stored as a `Segment`, a difference from whichever turn it has most in common with. This only
  saves room, and does not affect rollouts. It helps where siblings share a prompt, and where a clock in the
  instructions leaves every turn without a parent.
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
"""A new prompt is compared with its parent, and with this many of the latest turns."""
_FEW = 64
"""Saving this many ids or fewer is not worth having to read another turn's ids."""
_LEAST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot hold. vLLM reports the same number."""
_FOOTPRINT = 2048
"""About the bytes that a turn takes in memory besides its ids."""


@dataclass(frozen=True, slots=True)
class TurnOutcome:
    """What a trainer is told of a turn."""

    id: str | None
    choice: int
    finish_reason: str
    stop_reason: str | int | None
    history_fallback: str | None


@dataclass(frozen=True, slots=True)
class Output:
    """A reply's tokens. A token that was forced and not sampled has 0 in the mask, and NaN as its logprob.

    It is stored as all the ids, then all the logprobs, each in 32 little-endian bits, then a byte of mask
    each.
    """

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
    """How many of the parent's ids, counting its prompt and its reply, the child's prompt begins with."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """A turn that is about to join the tree."""

    outcome: TurnOutcome
    prompt: Sequence[int]
    output: Output
    built_on: Parent | None = None
    """The earlier turn whose ids the history policy built the prompt from, and how many it used."""
    note: StoredNote | None = None


@dataclass(frozen=True, slots=True)
class Node:
    outcome: TurnOutcome
    parent: Parent | None
    start: int
    """The length of its prompt."""
    prompt: Segment
    output: Output
    note: StoredNote | None


class Tree:
    """The turns of one trajectory. Turns are only appended, so another thread may safely read the tree."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.notes: dict[str, list[tuple[int, Note]]] = {}
        """The notes under each key, each with the number of its turn."""
        self.footprint = _FOOTPRINT
        self._latest = -1, array("I")
        """The last turn that `ids` assembled, and its ids. The next call most often builds on them."""

    def add(self, node: Node) -> None:
        if node.note:
            self.notes.setdefault(node.note.key, []).append((len(self.nodes), node.note.note))
        self.nodes.append(node)
        # The ids count twice, for `_latest`.
        self.footprint += _FOOTPRINT + 8 * len(node.prompt.ids) + 13 * len(node.output.ids)

    def ids(self, number: int) -> "array[int]":
        """The ids of a turn's prompt, followed by those of its reply."""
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
        """Check `built_on` against the prompt that the engine really got. None if they disagree.

        They can differ because vLLM truncated the prompt, or because the request brought its own token ids.
        """
        ids = self.ids(built_on.number)
        shared = shared_length(memoryview(ids), memoryview(prompt))
        if shared == len(ids):
            # The policy leaves out the parent's end of turn and lets the template write that. Here the
            # template wrote the same ids that the model sampled, so all of the parent's ids count.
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
    """A turn's place, for a `Segment`. The folder is empty, because it is always the trajectory's own."""
    return "", str(number)


def _number(place: Place | None) -> int:
    return int(place[1]) if place else -1
