"""Measuring JSON without parsing it, because parsing cannot be interrupted."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from turnstile.settings import Settings

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


class Size(NamedTuple):
    depth: int
    containers: int
    """Objects and arrays."""
    values: int
    """As counted by the commas between them."""

    def excess(self, limits: Settings) -> str | None:
        """The limit that this is past, in words."""
        for count, limit, what in (
            (self.depth, limits.max_json_depth, "levels of nesting"),
            (self.containers, limits.max_json_containers, "objects and arrays"),
            (self.values, limits.max_json_values, "values"),
        ):
            if count > limit:
                return f"more than this server's limit of {limit} {what}"
        return None


NOTHING = Size(0, 0, 0)


def sizes(raw: bytes, step: int, before: Size = NOTHING) -> Iterator[Size]:
    """The size so far, on top of `before`, after every `step` bytes. Nothing inside a string counts."""
    depth, (deepest, containers, values) = 0, before
    in_string = escaped = False
    for start in range(0, len(raw), step):
        piece = raw[start + escaped : start + step]
        if b"\\" in piece:
            piece = _without_escaped(piece)
        escaped = piece.endswith(b"\\")
        stretches = piece.split(b'"')
        structure = b"".join(stretches[in_string::2]).translate(None, _NOT_STRUCTURE)
        in_string ^= len(stretches) % 2 == 0

        brackets = structure.replace(b",", b"")
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth, deepest = depths[-1], max(deepest, max(depths))
        containers += brackets.count(b"[") + brackets.count(b"{")
        values += len(structure) - len(brackets)
        yield Size(deepest, containers, values)


def _without_escaped(piece: bytes) -> bytes:
    """With a space for each character that a backslash escapes. Code has thousands, too many for `re`."""
    codes = np.frombuffer(piece, np.uint8).copy()
    slashes = np.flatnonzero(codes == ord("\\"))
    run_starts = np.maximum.accumulate(slashes * (np.diff(slashes, prepend=-2) > 1))
    escaped = slashes[(slashes - run_starts) % 2 == 0] + 1
    codes[escaped[escaped < len(codes)]] = ord(" ")
    return codes.tobytes()
