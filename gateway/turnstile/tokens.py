"""Tokenizing only what is new in a prompt.

A tokenizer first splits its input at control tokens, and then works on each stretch alone. So a
prompt cut just before such a token has the ids of its pieces, end to end, and the pieces of earlier
turns can come from a cache. The start of a long prompt is also kept in *batches* of many pieces,
which are quicker to find and to join.
"""

import re
import sys
from array import array
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from cachetools import LRUCache

Encode = Callable[[str], Awaitable[list[int]]]

_ENTRY_OVERHEAD = 300
_BATCH = 2**14
"""The fewest characters of a batch."""
_AWKWARD = ("", " ", "\n", "a", " a ", "\n\né", "<")


def cannot_overlap(token: str, added: Collection[str]) -> bool:
    """Whether `token` is read as itself wherever it is spelled, and never as part of another added token."""
    openings = tuple(token[:length] for length in range(1, len(token)))
    return not token[0].isspace() and not any(
        (token in other and other != token) or other.endswith(openings) for other in added
    )


def _where_unrivalled(token: str, added: Collection[str]) -> str:
    """A pattern for `token`, except where another added token is spelled across its start or its end."""
    pattern = re.escape(token)
    for other in () if cannot_overlap(token, added) else added:
        for start in range(len(other)):
            shared, beyond = other[start : start + len(token)], other[start + len(token) :]
            if token.startswith(shared) and (start or beyond):
                pattern += f"(?!(?<={re.escape(other[:start] + token)}){re.escape(beyond)})"
    return pattern


class _Batch(NamedTuple):
    ids: Sequence[int]
    packed: bytes


class PackedIds(list[int]):
    """Ids that also come as 32-bit numbers, until the list is changed."""

    packed: bytes | None = None


def _unpacking(change: Callable[..., Any]) -> Callable[..., Any]:
    def changed(ids: PackedIds, *args: Any, **kwargs: Any) -> Any:
        ids.packed = None
        return change(ids, *args, **kwargs)

    return changed


for _name in (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__"),
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
):
    setattr(PackedIds, _name, _unpacking(getattr(list, _name)))


class PieceCache:
    """`cuts` are the tokens to cut before, with their ids. It holds at most about `size` bytes.

    `added` are all the added tokens, which it needs if one of them can overlap a cut.
    """

    def __init__(
        self, cuts: Mapping[str, int], encode: Encode, size: int, added: Collection[str] = ()
    ) -> None:
        self._cuts = cuts
        self._encode = encode
        self._cut_ids = frozenset(cuts.values())
        self._cut = re.compile("|".join(_where_unrivalled(cut, added) for cut in cuts))
        self._kept: LRUCache[Hashable, tuple[int, Any]] = LRUCache(size, lambda entry: entry[0])
        self._ints: dict[int, int] = {}

    async def encode(self, text: str, owner: Hashable) -> list[int]:
        """An `owner` hits only what it put in, so that timing tells it nothing of another's text."""
        batches, start = list[_Batch](), 0
        while (cut := self._cut.search(text, start + _BATCH)) and (
            entry := self._kept.get((owner, text[start : cut.start()], _Batch))
        ):
            batches.append(entry[1])
            start = cut.start()
        pieces = self._cut_up(text[start:])
        if (encoded := await self._encode_pieces(pieces, owner)) is None:
            return await self._encode(text)
        batches += self._as_batches(pieces, encoded, owner)
        ids = PackedIds(batches[0].ids)
        for batch in batches[1:]:
            ids += batch.ids
        ids.packed = b"".join(batch.packed for batch in batches)
        return ids

    async def _encode_pieces(self, pieces: list[str], owner: Hashable) -> "list[array[int]] | None":
        """None if they cannot be tokenized apart after all."""
        known = {piece: entry[1] for piece in pieces if (entry := self._kept.get((owner, piece)))}
        if new := [piece for piece in dict.fromkeys(pieces) if piece not in known]:
            joined = "".join(new)
            encoded = self._split(await self._encode(joined))
            # Text can come out as a cut token, as an unknown word does, and a new neighbour can overlap one.
            if len(encoded) != len(new) or self._cut_up(joined) != new:
                return None
            for piece, ids in zip(new, encoded, strict=True):
                known[piece] = ids
                self._keep((owner, piece), ids, sys.getsizeof(piece) + 4 * len(ids))
        return [known[piece] for piece in pieces]

    def _as_batches(
        self, pieces: list[str], encoded: "list[array[int]]", owner: Hashable
    ) -> Iterator[_Batch]:
        """Each is kept but the last, which the next turn will make longer."""
        start = length = 0
        for end, piece in enumerate(pieces, 1):
            length += len(piece)
            if length >= _BATCH or end == len(pieces):
                packed = b"".join(encoded[start:end])
                ids = memoryview(packed).cast("I").tolist()
                if end == len(pieces):
                    yield _Batch(ids, packed)
                    return
                # An `int` of its own for each id would take five times the memory.
                yield (batch := _Batch(tuple(map(self._ints.setdefault, ids, ids)), packed))
                text = "".join(pieces[start:end])
                self._keep((owner, text, _Batch), batch, sys.getsizeof(text) + 12 * len(ids))
                start, length = end, 0

    def _keep(self, key: Hashable, value: object, size: int) -> None:
        if size + _ENTRY_OVERHEAD <= self._kept.maxsize:
            self._kept[key] = size + _ENTRY_OVERHEAD, value

    def _cut_up(self, text: str) -> list[str]:
        starts = [0, *(cut.start() for cut in self._cut.finditer(text, 1))]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]

    def _split(self, ids: list[int]) -> list["array[int]"]:
        starts = [0, *(at for at, token in enumerate(ids) if at and token in self._cut_ids)]
        return [
            array("I", ids[start:end]) for start, end in zip(starts, [*starts[1:], len(ids)], strict=True)
        ]

    async def is_exact(self) -> bool:
        """Try the tokenizer on the texts around a cut that are most likely to merge across it."""
        for cut, before, after in product(self._cuts, _AWKWARD, _AWKWARD):
            pieces = [before, f"{cut}{after}", f"{cut}{before}"]
            apart = [token for piece in pieces if piece for token in await self._encode(piece)]
            if apart != await self._encode("".join(pieces)) or apart.count(self._cuts[cut]) != 2:
                return False
        return True
