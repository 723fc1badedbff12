"""Noticing that a model has begun to repeat itself. The less sure the guard is, the longer it waits.

Nobody asks for a thousand tokens of white space, or of one sentence, so those are cut early. A grid of
zeros or all the verses of a song may be just what was asked for, so any other repetition gets five times
as long.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice

from turnstile.stops.novelty import Novelty
from turnstile.stops.prose import is_prose

_CHECK_EVERY = 16
_BLOCK = 256
"""The tokens whose text is read for news at a time."""


@dataclass(frozen=True, slots=True)
class LoopRule:
    """A reply loops once it ends in any of these. All but `copies` are counts of tokens.

    - `span` of white space.
    - `copies` copies of one cycle of up to `max_period`, which together fill `span` if they are prose, and
      `data_span` if not.
    - `stale_span` that say nothing new, each compared with the `look_back` before it. That is the shorter of
      the two, so that a draft of any length may be written out once more.
    """

    span: int = 1000
    copies: int = 4
    max_period: int = 2048
    data_span: int = 5120
    stale_span: int = 5120
    look_back: int = 4096


class LoopGuard:
    """Looks at a window of fixed size every few tokens, so the work per token is constant."""

    def __init__(self, rule: LoopRule) -> None:
        self._rule = rule
        self._window = max(rule.span, rule.data_span, rule.copies * rule.max_period, _BLOCK)
        self._fresh: list[int] = []
        self._fresh_text: list[str] = []
        self._recent = ""  # One character a token, newest first: `str.find` does the searching.
        self._texts = deque[str](maxlen=self._window // _CHECK_EVERY)  # Newest first, one for each check.
        self._count = 0
        self._blank = 0
        self._next_search = 0
        self._cycle_span: int | None = None  # What the current cycle may fill, once its text has been judged.
        self._novelty: Novelty | None = None
        self._is_stale = False

    def feed(self, token: int, text: str) -> bool:
        """Take the next token and the text that it added. True if the reply is looping."""
        if text:  # No text is not white space: a server may run with no tokenizer, or hide audio tokens.
            self._blank = self._blank + 1 if text.isspace() else 0
        self._fresh.append(token)
        self._fresh_text.append(text)
        return len(self._fresh) == _CHECK_EVERY and self._check()

    def _check(self) -> bool:
        self._recent = "".join(map(chr, reversed(self._fresh))) + self._recent[: self._window]
        self._texts.appendleft("".join(self._fresh_text))
        self._fresh.clear()
        self._fresh_text.clear()
        self._count += _CHECK_EVERY
        if self._count % _BLOCK == 0:
            self._is_stale = self._read_block()
        return self._is_stale or self._blank >= self._rule.span or self._has_cycled_for_too_long()

    def _read_block(self) -> bool:
        rule = self._rule
        if self._novelty is None:  # Most replies end before they need one.
            span = math.ceil(max(rule.span, rule.stale_span) / _BLOCK)
            self._novelty = Novelty(span, look_back=max(rule.look_back // _BLOCK - 1, 0))
        return self._novelty.has_run_out(self._text(_BLOCK))

    def _has_cycled_for_too_long(self) -> bool:
        rule = self._rule
        if self._count < self._next_search:
            return False
        if not (length := self._cycle_length(rule.span)):
            self._cycle_span = None
            # With three copies or more, a loop's last two thirds of a span have all occurred before. If not
            # even the last half has, the next sixth cannot complete one.
            if not self._last_occurred(rule.span // 2):
                self._next_search = self._count + rule.span // 6
            return False
        if self._cycle_span is None:
            text, is_fenced = self._text(length), self._novelty and self._novelty.is_in_fence
            is_sure = text.isspace() or (not is_fenced and is_prose(text))
            self._cycle_span = rule.span if is_sure else rule.data_span
        if length >= self._cycle_span:
            return True
        self._next_search = self._count + rule.span // 6  # The long wait need not end to the token.
        return bool(self._cycle_length(self._cycle_span))

    def _cycle_length(self, span: int) -> int:
        """How many tokens make enough copies of the cycle in which the reply ends. 0 if there is none.

        If a text ends in a cycle of period p, then its last n >= p tokens last occurred exactly p tokens
        earlier. One substring search therefore finds any period up to n, whatever repeats inside the
        cycle, and a few sizes of n cover them all.
        """
        rule, recent = self._rule, self._recent
        if len(recent) < span:
            return 0
        size = span // 2
        while period := self._last_occurred(size):
            length = max(span, rule.copies * period)
            if recent.startswith(recent[: length - period], period):
                return length
            if size >= rule.max_period:
                break
            size *= rule.copies - 1
        return 0

    def _last_occurred(self, size: int) -> int:
        """How many tokens earlier the last `size` also stand, within the longest period. Otherwise 0."""
        return max(self._recent.find(self._recent[:size], 1, size + self._rule.max_period), 0)

    def _text(self, tokens: int) -> str:
        return "".join([*islice(self._texts, tokens // _CHECK_EVERY)][::-1])
