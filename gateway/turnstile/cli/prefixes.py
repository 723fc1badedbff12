"""How many token ids several prompts have in common, at their start or at their end."""

from collections.abc import Sequence
from itertools import takewhile


def shared_start(*prompts: Sequence[int]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))))


def shared_end(*prompts: Sequence[int]) -> int:
    return shared_start(*(ids[::-1] for ids in prompts))
