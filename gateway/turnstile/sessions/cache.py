"""What a process keeps in memory of what it has read, bounded by the memory that it really takes."""

import sys
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import Any

from cachetools import LRUCache

_SLOT = 512
"""The bytes of a key, and of its place in the cache's own tables."""


class Cache(LRUCache[Hashable, Any]):
    """A value may say its own `footprint`. One that is larger than the cache is not kept."""

    def __init__(self, size: int) -> None:
        super().__init__(size, lambda value: _SLOT + (getattr(value, "footprint", 0) or footprint(value)))

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.pop(key, None)
        if self.getsizeof(value) <= self.maxsize:
            super().__setitem__(key, value)


def footprint(value: Any) -> int:
    """Parsed JSON takes three to six times its stored size, so it has to be measured."""
    size = -(-sys.getsizeof(value) // 16) * 16  # As the allocator rounds it.
    match value:
        case str():
            return size
        case dict():
            return size + sum(map(footprint, value)) + sum(map(footprint, value.values()))
        case list() | tuple():
            return size + sum(map(footprint, value))
    if is_dataclass(value):
        return size + sum(footprint(getattr(value, field.name)) for field in fields(value))
    return size
