"""Which tokens of a reply a thinking budget has forced.

Under `thinking_token_budget`, which is what Anthropic's `budget_tokens` becomes, vLLM's sampler ends a long
thought itself, and reports the tokens as if the model had chosen them. A trajectory must not train on those
tokens. The sampler's rule depends on the ids alone, so we find them by applying it again: a token was forced
if the last thought before it was still open and had used up the budget.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    tokens: int
    start: Sequence[int]
    end: Sequence[int]
    """The ids that open a thought, and those that close it."""

    def forced(self, prompt: Sequence[int], reply: Sequence[int]) -> Iterator[int]:
        """The positions of the forced tokens in `reply`. A thought's tokens in the prompt use budget too."""
        start, end, ids = _searchable(self.start), _searchable(self.end), _searchable([*prompt, *reply])
        opened = ids.find(start, max(ids.rfind(start, 0, len(prompt)), 0))
        while opened >= 0:
            closed, reopened = ids.find(end, opened), ids.find(start, opened + 1)
            over = min(
                len(ids) if closed < 0 else closed + len(end),
                len(ids) if reopened < 0 else reopened + len(start),
            )
            yield from range(max(opened + len(start) + self.tokens - len(prompt), 0), over - len(prompt))
            opened = reopened


def _searchable(ids: Sequence[int]) -> str:
    """One character for each id, so that `str.find` can search for a sequence of ids."""
    return "".join(map(chr, ids))
