"""A turn's token ids, stored as their difference from an earlier turn's, so that a turn writes little.

That difference is a *segment*, and the earlier turn's segment is its *parent*. Most often the new ids begin
with the old ones, and the segment holds the rest. If the prompt was tokenized afresh, say because its
instructions hold a clock, it still repeats long runs of the old ids. Its segment is then a *patch*, which
refers to those runs.

A stored segment is one line of JSON, followed by its own ids as little-endian 32-bit integers. The line is:

    [PARENT, INHERITED]                 PARENT is `[folder, name]`, or null if there is none
    [["patch", "", PARENT, RUNS], 0]    for a patch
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
"""A place that never exists, written before a patch's real parent.

The first release knows no patches. It takes this for the parent, finds nothing there, and falls back.
"""


@dataclass(frozen=True, slots=True)
class Segment:
    parent: Place | None
    inherited: int
    """How many of the parent's ids come before `ids`."""
    ids: Sequence[int]
    runs: Sequence[Sequence[int]] = ()
    """A patch's runs. Each is: how many more of `ids` go before it, its start in the parent, its length."""

    @classmethod
    def patch(cls, parent: Place, old: "array[int]", new: "array[int]") -> "Segment":
        """Express `new` as a patch against `old`, as rsync does: look up each window among `old`'s blocks."""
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
        """The turn's whole ids, given its parent's whole `ids`. This may modify that array."""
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
