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
    """Estimated as the number of commas outside strings."""

    def excess(self, limits: Settings) -> str | None:
        """Names the first limit that this size exceeds, for an error message. None if it exceeds none."""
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
    """Yields the size so far after every `step` bytes, starting from `before`. Text in strings is skipped."""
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
    """Replace each character that a backslash escapes with a space.

    Source code in a string has thousands of escapes, and `re` would be too slow for so many.
    """
    codes = np.frombuffer(piece, np.uint8).copy()
    slashes = np.flatnonzero(codes == ord("\\"))
    run_starts = np.maximum.accumulate(slashes * (np.diff(slashes, prepend=-2) > 1))
    escaped = slashes[(slashes - run_starts) % 2 == 0] + 1
    codes[escaped[escaped < len(codes)]] = ord(" ")
    return codes.tobytes()
