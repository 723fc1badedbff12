"""A turn's ids, stored as what they add to an earlier turn's. So each turn writes only itself.

Most often the new ids begin with the old ones, and a segment holds the rest. If the prompt was built afresh,
say because its instructions hold a clock, it still repeats long runs of the old ids. Its segment is then a
*patch*, which names those runs.
"""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from turnstile.sessions.codec import decode, encode
from turnstile.sessions.stores import Place

_BLOCK = 16
"""The shortest run that a patch looks for, in ids."""

_NOWHERE = ("patch", "")
"""Stands before a patch's parent. A release that knows no patches looks there, and so falls back."""


@dataclass(frozen=True, slots=True)
class Segment:
    parent: Place | None
    inherited: int
    """How many of the parent's ids come before `ids`."""
    ids: Sequence[int]
    runs: Sequence[Sequence[int]] = ()
    """Of a patch, for each run: how many more of `ids` come first, its start in the parent, its length."""

    @classmethod
    def patch(cls, parent: Place, old: "array[int]", new: "array[int]") -> "Segment":
        """As rsync does it: look up each stretch of `new` among the blocks of `old`."""
        starts = reversed(range(0, len(old) - _BLOCK + 1, _BLOCK))
        blocks = {old[start : start + _BLOCK].tobytes(): start for start in starts}
        own, runs, at, done = array("I"), [], 0, 0
        while at + _BLOCK <= len(new):
            start = blocks.get(new[at : at + _BLOCK].tobytes())
            if start is None:
                at += 1
                continue
            length = shared_length(memoryview(old)[start:], memoryview(new)[at:])
            own += new[done:at]
            runs.append((at - done, start, length))
            at = done = at + length
        return cls(parent if runs else None, 0, own + new[done:], runs)

    def after(self, ids: "array[int]") -> "array[int]":
        """The turn's ids, given its parent's, which this may change."""
        own = array("I", self.ids)
        if not self.runs:
            ids[self.inherited :] = own
            return ids
        whole, at = array("I"), 0
        for count, start, length in self.runs:
            whole += own[at : at + count] + ids[start : start + length]
            at += count
        return whole + own[at:]

    def encode(self) -> bytes:
        parent = [*_NOWHERE, self.parent, self.runs] if self.runs else self.parent
        return encode([parent, self.inherited]) + b"\n" + struct.pack(f"<{len(self.ids)}I", *self.ids)

    @classmethod
    def decode(cls, stored: bytes) -> "Segment":
        header, _, ids = stored.partition(b"\n")
        parent, inherited = decode(header)
        parent, runs = parent[2:] if parent and parent[2:] else (parent, ())
        return cls(as_place(parent), inherited, array("I", struct.unpack(f"<{len(ids) // 4}I", ids)), runs)


def as_place(value: list[str] | None) -> Place | None:
    return (value[0], value[1]) if value else None


def shared_length(old: memoryview, new: memoryview) -> int:
    """How many ids both begin with."""
    length, most = 0, min(len(old), len(new))
    for step in (1024, 32, 1):
        while length + step <= most and old[length : length + step] == new[length : length + step]:
            length += step
    return length
