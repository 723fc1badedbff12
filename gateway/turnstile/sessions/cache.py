"""A process's cache of what it has read from the store, limited by the memory that the values take."""

import sys
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import Any

from cachetools import LRUCache

_SLOT = 512
"""The overhead of one value in bytes: its key, and its slot in the cache's own tables."""


class Cache(LRUCache[Hashable, Any]):
    """An LRU cache of `size` bytes. A value that is larger than the whole cache is not kept.

    A value may report its size in an attribute `footprint`. Otherwise it is measured.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, lambda value: _SLOT + (getattr(value, "footprint", 0) or footprint(value)))

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.pop(key, None)
        if self.getsizeof(value) <= self.maxsize:
            super().__setitem__(key, value)


def footprint(value: Any) -> int:
    """The bytes of memory that a value takes. For parsed JSON, that is three to six times its stored size."""
    size = -(-sys.getsizeof(value) // 16) * 16  # The allocator rounds up to 16 bytes.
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
