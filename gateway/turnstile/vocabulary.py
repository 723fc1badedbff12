"""What Turnstile needs to know of a tokenizer, as plain values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Vocabulary:
    size: int
    """How many ids the model can sample."""
    ids: Mapping[str, int] = field(default_factory=dict)
    """Every token, by its spelling."""
    added: Mapping[int, str] = field(default_factory=dict)
    """The tokens that the tokenizer never splits or merges."""
    special: Mapping[int, str] = field(default_factory=dict)
    """The added tokens that decoding hides."""

    @classmethod
    def of(cls, tokenizer: Any, size: int) -> "Vocabulary":
        """Read a transformers tokenizer, or a vLLM tokenizer with the same interface."""
        ids = tokenizer.get_vocab()
        flagged = getattr(tokenizer, "added_tokens_decoder", {})
        special_ids = {*tokenizer.all_special_ids, *(id_ for id_, token in flagged.items() if token.special)}
        added_ids = {*special_ids, *flagged}
        added = {id_: spelling for spelling, id_ in ids.items() if id_ in added_ids}
        return cls(size, ids, added, {id_: added[id_] for id_ in special_ids & added.keys()})

    @property
    def has_text(self) -> bool:
        """False on a server with no tokenizer, which takes and gives only ids."""
        return bool(self.ids)

    def id_of(self, spelling: str) -> int | None:
        """The id with this spelling, if the model can sample it."""
        token = self.ids.get(spelling, self.size)
        return token if token < self.size else None

    def holds_special(self, text: str) -> bool:
        """Whether `text` spells out a whole special token."""
        return any(
            text[start.start() : start.start() + length] in self._special_spellings
            for start in self._special_starts.finditer(text)
            for length in self._special_lengths
        )

    @cached_property
    def _special_spellings(self) -> frozenset[str]:
        return frozenset(filter(None, self.special.values()))

    @cached_property
    def _special_lengths(self) -> frozenset[int]:
        return frozenset(map(len, self._special_spellings))

    @cached_property
    def _special_starts(self) -> re.Pattern[str]:
        # Some vocabularies have thousands of special tokens, but those begin in only a few different ways.
        openings = {re.escape(spelling[:3]) for spelling in self._special_spellings}
        return re.compile(f"(?={'|'.join(openings)})")
