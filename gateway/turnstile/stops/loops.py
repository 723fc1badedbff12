"""Noticing that a model has begun to repeat itself."""

from dataclasses import dataclass

_CHECK_EVERY = 16


@dataclass(frozen=True, slots=True)
class LoopRule:
    """A reply loops once it ends in `copies` copies of one cycle that together fill `span` tokens,
    or in `span` tokens of white space."""

    span: int = 1000
    copies: int = 4
    max_period: int = 2048


class LoopGuard:
    """Looks at a window of fixed size every few tokens, so the work per token is constant.

    If a text ends in a cycle of period p, then its last n >= p tokens last occurred exactly p
    tokens earlier. One substring search therefore finds any period up to n, whatever repeats inside
    the cycle, and a few sizes of n cover them all.
    """

    def __init__(self, rule: LoopRule) -> None:
        self._rule = rule
        self._window = max(rule.span, rule.copies * rule.max_period)
        self._fresh: list[int] = []
        self._recent = ""  # One character a token, newest first: `str.find` does the searching.
        self._blank = 0

    def feed(self, token: int, text: str) -> bool:
        """Take the next token and the text that it added. True if the reply is looping."""
        if text:  # No text is not white space: a server may run with no tokenizer, or hide audio tokens.
            self._blank = self._blank + 1 if text.isspace() else 0
        self._fresh.append(token)
        if len(self._fresh) < _CHECK_EVERY:
            return False
        self._recent = "".join(map(chr, reversed(self._fresh))) + self._recent[: self._window]
        self._fresh.clear()
        return self._blank >= self._rule.span or self._ends_in_cycle()

    def _ends_in_cycle(self) -> bool:
        rule, recent = self._rule, self._recent
        if len(recent) < rule.span:
            return False
        size = rule.span // 2
        while True:
            period = recent.find(recent[:size], 1, size + min(size, rule.max_period))
            span = max(rule.span, rule.copies * period)
            if period > 0 and recent.startswith(recent[: span - period], period):
                return True
            if size >= rule.max_period:
                return False
            size *= rule.copies - 1
