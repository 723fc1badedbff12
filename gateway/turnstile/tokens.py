"""Tokenizing only what is new in a prompt.

A tokenizer first splits its input at control tokens, and then works on each stretch alone. So if we split a
prompt just before such a token, its ids are those of its *pieces*, end to end, and the pieces of earlier
turns can come from a cache. The start of a long prompt is also kept in *batches* of many pieces, which are
quicker to find and to join.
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
"""The fewest characters in a batch."""
_NEIGHBOURS = ("", " ", "\n", "a", " a ", "\n\né", "<")
"""The texts that a tokenizer is most likely to merge across a split."""


def cannot_overlap(token: str, added: Collection[str]) -> bool:
    """Whether `token` is read as itself wherever it is spelled, and never as part of another added token."""
    openings = tuple(token[:length] for length in range(1, len(token)))
    return not token[0].isspace() and not any(
        (token in other and other != token) or other.endswith(openings) for other in added
    )


def _pattern_without_overlaps(token: str, added: Collection[str]) -> str:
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
    """A list of ids that also carries them `packed` as 32-bit numbers. Any change to it clears `packed`."""

    packed: bytes | None = None


def _clearing_packed(change: Callable[..., Any]) -> Callable[..., Any]:
    def changed(ids: PackedIds, *args: Any, **kwargs: Any) -> Any:
        ids.packed = None
        return change(ids, *args, **kwargs)

    return changed


for _name in (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__"),
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
):
    setattr(PackedIds, _name, _clearing_packed(getattr(list, _name)))


class PieceCache:
    """A cache of the ids of pieces and batches, which holds at most about `size` bytes.

    A text is split before each of the *split tokens*, and `cuts` maps their spellings to their ids. `added`
    holds all the added tokens. It is needed only if one of them can overlap a split token.
    """

    def __init__(
        self, cuts: Mapping[str, int], encode: Encode, size: int, added: Collection[str] = ()
    ) -> None:
        self._split_tokens = cuts
        self._encode = encode
        self._split_token_ids = frozenset(cuts.values())
        self._split_pattern = re.compile("|".join(_pattern_without_overlaps(token, added) for token in cuts))
        self._kept: LRUCache[Hashable, tuple[int, Any]] = LRUCache(size, lambda entry: entry[0])
        self._ints: dict[int, int] = {}

    async def encode(self, text: str, owner: Hashable) -> list[int]:
        """The ids of `text`. Owners share no entries, so timing reveals nothing about another's text."""
        batches, start = list[_Batch](), 0
        while (split := self._split_pattern.search(text, start + _BATCH)) and (
            entry := self._kept.get((owner, text[start : split.start()], _Batch))
        ):
            batches.append(entry[1])
            start = split.start()
        pieces = self._split_text(text[start:])
        if (encoded := await self._encode_pieces(pieces, owner)) is None:
            return await self._encode(text)
        batches += self._as_batches(pieces, encoded, owner)
        ids = PackedIds(batches[0].ids)
        for batch in batches[1:]:
            ids += batch.ids
        ids.packed = b"".join(batch.packed for batch in batches)
        return ids

    async def _encode_pieces(self, pieces: list[str], owner: Hashable) -> "list[array[int]] | None":
        """The ids of each piece. None if it turns out that the pieces cannot be tokenized separately."""
        known = {piece: entry[1] for piece in pieces if (entry := self._kept.get((owner, piece)))}
        if new := [piece for piece in dict.fromkeys(pieces) if piece not in known]:
            joined = "".join(new)
            encoded = self._split_ids(await self._encode(joined))
            # Two things can break the match between pieces and ids. Ordinary text can be tokenized as a split
            # token, as an unknown word becomes `<unk>`. And joining the new pieces gives them new neighbours,
            # which can overlap a split token.
            if len(encoded) != len(new) or self._split_text(joined) != new:
                return None
            for piece, ids in zip(new, encoded, strict=True):
                known[piece] = ids
                self._keep((owner, piece), ids, sys.getsizeof(piece) + 4 * len(ids))
        return [known[piece] for piece in pieces]

    def _as_batches(
        self, pieces: list[str], encoded: "list[array[int]]", owner: Hashable
    ) -> Iterator[_Batch]:
        """Group the pieces into batches. Cache all but the last, which the next turn will make longer."""
        start = length = 0
        for end, piece in enumerate(pieces, 1):
            length += len(piece)
            if length >= _BATCH or end == len(pieces):
                packed = b"".join(encoded[start:end])
                ids = memoryview(packed).cast("I").tolist()
                if end == len(pieces):
                    yield _Batch(ids, packed)
                    return
                # Equal ids share one `int` object. One object for each would take five times the memory.
                yield (batch := _Batch(tuple(map(self._ints.setdefault, ids, ids)), packed))
                text = "".join(pieces[start:end])
                self._keep((owner, text, _Batch), batch, sys.getsizeof(text) + 12 * len(ids))
                start, length = end, 0

    def _keep(self, key: Hashable, value: object, size: int) -> None:
        if size + _ENTRY_OVERHEAD <= self._kept.maxsize:
            self._kept[key] = size + _ENTRY_OVERHEAD, value

    def _split_text(self, text: str) -> list[str]:
        starts = [0, *(split.start() for split in self._split_pattern.finditer(text, 1))]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]

    def _split_ids(self, ids: list[int]) -> list["array[int]"]:
        starts = [0, *(at for at, token in enumerate(ids) if at and token in self._split_token_ids)]
        return [
            array("I", ids[start:end]) for start, end in zip(starts, [*starts[1:], len(ids)], strict=True)
        ]

    async def is_exact(self) -> bool:
        """Whether splitting leaves the ids unchanged, tried with `_NEIGHBOURS` around each split token."""
        for (spelling, id_), before, after in product(self._split_tokens.items(), _NEIGHBOURS, _NEIGHBOURS):
            pieces = [before, f"{spelling}{after}", f"{spelling}{before}"]
            apart = [token for piece in pieces if piece for token in await self._encode(piece)]
            if apart != await self._encode("".join(pieces)) or apart.count(id_) != 2:
                return False
        return True
