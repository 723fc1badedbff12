"""How much a store holds."""

from dataclasses import dataclass
from typing import Any

from turnstile.cli.store import walk
from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import GROUPS, Tally
from turnstile.cli.store.selection import Selection
from turnstile.sessions.stores.base import Usage


@dataclass(frozen=True, slots=True)
class Stats:
    location: str
    usage: Usage
    """Of the whole store, whoever's folders were counted."""
    counts: Tally
    sizes: Tally | None

    @property
    def public(self) -> dict[str, Any]:
        return {
            "store": self.location,
            "size": self.usage.size,
            "capacity": self.usage.capacity,
            "counts": {group: self.counts[group] for group in GROUPS},
            "sizes": None if self.sizes is None else {group: self.sizes[group] for group in GROUPS},
        }


async def measure(store: Connection, selection: Selection, *, with_sizes: bool) -> Stats:
    counts, sizes = Tally(), Tally()
    async for folder in (walk.contents if with_sizes else walk.outlines)(store, selection, "Reading"):
        counts[folder.group] += 1
        sizes[folder.group] += folder.size
    return Stats(store.location, await store.usage(), counts, sizes if with_sizes else None)
