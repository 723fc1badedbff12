"""Noticing that a model has begun to repeat itself. The less sure the guard is, the longer it waits.

Nobody asks for a thousand tokens of white space, or of one sentence repeated, so such a reply is cut early.
But a grid of zeros or all the verses of a song may be just what was asked for, so by default any other
repetition may go on five times as long.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice

from turnstile.stops.novelty import Novelty
from turnstile.stops.prose import is_prose

_CHECK_EVERY = 16
_BLOCK = 256
"""How many tokens make one block of text for `Novelty`."""


@dataclass(frozen=True, slots=True)
class LoopRule:
    """When a reply counts as looping. Every field but `copies` is a number of tokens.

    A reply loops once it ends in any of these:

    - `span` tokens of white space.
    - At least `copies` copies of one cycle of up to `max_period` tokens. Together they must fill `span`
      tokens if they are prose, and `data_span` tokens if not.
    - `stale_span` tokens that say nothing new, when compared with the `look_back` tokens before them.

    `look_back` is shorter than `stale_span`, so that the model may write out a draft of any length a second
    time. The copy of a short draft ends before `stale_span`, and the original of a long one is too far back
    to be compared.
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
        # The latest tokens, newest first. Each is stored as one character, so that `str.find` can search
        # them.
        self._recent = ""
        self._texts = deque[str](maxlen=self._window // _CHECK_EVERY)  # The text of each check, newest first.
        self._count = 0
        self._blank = 0
        self._next_search = 0
        # How many tokens the current cycle may fill. None until its text has been judged to be prose or data.
        self._cycle_span: int | None = None
        self._novelty: Novelty | None = None
        self._is_stale = False

    def feed(self, token: int, text: str) -> bool:
        """Take the next token and the text that it added. True if the reply is looping."""
        # A token with no text does not count as white space: a server may run with no tokenizer, or hide
        # audio tokens.
        if text:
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
        if self._novelty is None:  # Built late, because most replies end before their first block.
            span = math.ceil(max(rule.span, rule.stale_span) / _BLOCK)
            self._novelty = Novelty(span, look_back=max(rule.look_back // _BLOCK - 1, 0))
        return self._novelty.has_run_out(self._text(_BLOCK))

    def _has_cycled_for_too_long(self) -> bool:
        rule = self._rule
        if self._count < self._next_search:
            return False
        if not (length := self._cycle_length(rule.span)):
            self._cycle_span = None
            # A loop has three copies or more, so its last two thirds of a span repeat earlier tokens. If not
            # even the last half of a span does so now, no loop can be complete within the next sixth of a
            # span, and we need not search until then.
            if not self._last_occurred(rule.span // 2):
                self._next_search = self._count + rule.span // 6
            return False
        if self._cycle_span is None:
            text, is_fenced = self._text(length), self._novelty and self._novelty.is_in_fence
            is_sure = text.isspace() or (not is_fenced and is_prose(text))
            self._cycle_span = rule.span if is_sure else rule.data_span
        if length >= self._cycle_span:
            return True
        # `data_span` need not be enforced to the exact token, so search less often while it fills.
        self._next_search = self._count + rule.span // 6
        return bool(self._cycle_length(self._cycle_span))

    def _cycle_length(self, span: int) -> int:
        """The length of the loop that ends the reply: `span`, or `copies` periods if that is more. Or 0.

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
        """The distance back to the previous occurrence of the last `size` tokens. 0 if over `max_period`."""
        return max(self._recent.find(self._recent[:size], 1, size + self._rule.max_period), 0)

    def _text(self, tokens: int) -> str:
        return "".join([*islice(self._texts, tokens // _CHECK_EVERY)][::-1])
