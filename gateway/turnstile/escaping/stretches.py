"""Tokenizing a marked text, one stretch between two marks at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from turnstile.escaping.marks import MARK

_BATCH = 256
"""The most stretches in one call of the tokenizer, which holds the GIL while it builds its result."""

# Tokenized in front of a stretch that continues another, so that SentencePiece adds no opening space.
# No vocabulary merges a snowman with what follows it.
_ANCHOR = "\N{SNOWMAN}"


@dataclass(frozen=True, slots=True)
class Tokenized:
    ids: list[int]
    offsets: list[tuple[int, int]]
    """Where each token stands in the text without its marks. Empty unless it was asked for."""


class Stretches:
    """Tokenizes marked texts with a transformers `tokenizer`, which need not have a Rust backend."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        anchor, word, both = self._call([_ANCHOR, "a", _ANCHOR + "a"])["input_ids"]
        opens_with_space = anchor + word != both
        self._anchor = _ANCHOR if opens_with_space else ""
        self._anchor_ids: list[int] = anchor if opens_with_space else []

    def tokenize(self, text: str, *, offsets: bool = False) -> Tokenized:
        """The ids of the stretches of `text`, end to end. No BOS or EOS is added."""
        whole, place = Tokenized([], []), 0
        stretches = _between_marks(text)
        batch, anchor, anchor_ids = [next(stretches)], "", list[int]()
        while batch:
            encoded = self._call([anchor + stretch for stretch in batch], offsets)
            for row, stretch in enumerate(batch):
                ids, spans, shift = *_row(encoded, row), len(anchor)
                skip = len(anchor_ids)
                # The anchor merged with the stretch, so skipping its ids could lose a character. Tokenize the
                # stretch alone, even though that may add a space.
                if ids[:skip] != anchor_ids:
                    ids, spans, shift, skip = *_row(self._call([stretch], offsets), 0), 0, 0
                whole.ids.extend(ids[skip:])
                whole.offsets.extend(
                    (place - shift + start, place - shift + end) for start, end in spans[skip:]
                )
                place += len(stretch)
            batch, anchor, anchor_ids = list(islice(stretches, _BATCH)), self._anchor, self._anchor_ids
        return whole

    def _call(self, texts: list[str], offsets: bool = False) -> Any:
        wanted = {"return_offsets_mapping": True} if offsets else {}
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, **wanted)


def within(text: str, tokens: int, *, from_end: bool) -> str:
    """The first `tokens + 1` stretches of a marked text, or the last ones if `from_end`.

    This bounds the work on a text that is too long. Every stretch has at least one token, so if the whole
    text has more than `tokens`, this part does too.
    """
    kept = tokens + 1
    return MARK.join(text.rsplit(MARK, kept)[-kept:] if from_end else text.split(MARK, kept)[:kept])


def _row(encoded: Any, row: int) -> tuple[list[int], list[tuple[int, int]]]:
    return encoded["input_ids"][row], encoded["offset_mapping"][row] if "offset_mapping" in encoded else []


def _between_marks(text: str) -> Iterator[str]:
    """Like `text.split(MARK)`, but lazy. `split` would hold the GIL until it had found every mark."""
    start = 0
    while (end := text.find(MARK, start)) >= 0:
        yield text[start:end]
        start = end + len(MARK)
    yield text[start:]
