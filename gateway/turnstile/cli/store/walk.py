"""Going through the data in a store: each folder once, and the pointers after all that they point at."""

from collections.abc import AsyncIterator

from turnstile.cli.store import progress
from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import EDITION, POINTERS, Folder, is_data, kind_of
from turnstile.cli.store.names import Names
from turnstile.cli.store.selection import Selection


async def contents(store: Connection, selection: Selection, label: str) -> AsyncIterator[Folder]:
    """Each folder with the values that have a meaning in another store."""
    async for page in _selected(store, selection, label):
        async for name, values in store.read_folders(list(page)):
            if kind_of(name) == "family":
                values.pop(EDITION, None)
            if values:  # Otherwise it has been deleted since the scan.
                yield Folder(name, page[name], values)


async def outlines(store: Connection, selection: Selection, label: str) -> AsyncIterator[Folder]:
    """Each folder with only the values that tell its group, which is far quicker."""
    async for page in _selected(store, selection, label):
        gaps = await store.read([(name, "gap") for name in page if kind_of(name) == "response"])
        for name, ttl in page.items():
            yield Folder(name, ttl, {"gap": gaps[name, "gap"]} if (name, "gap") in gaps else {})


async def _selected(store: Connection, selection: Selection, label: str) -> AsyncIterator[dict[str, float]]:
    seen = Names()
    with progress.bar(label, await _count(store) if progress.is_shown() else None) as advance:
        async for page in _pointers_last(store):
            names = [name for name in page if is_data(name) and seen.add(name)]
            yield {name: page[name] for name in await selection.among(store, names)}
            advance(len(names))


async def _pointers_last(store: Connection) -> AsyncIterator[dict[str, float]]:
    async for page in store.scan():
        yield {name: ttl for name, ttl in page.items() if not name.startswith(POINTERS)}
    async for page in store.scan(POINTERS):
        yield page


async def _count(store: Connection) -> int:
    total = 0
    with progress.bar("Counting", None) as advance:
        async for page in store.scan():
            advance(count := sum(map(is_data, page)))
            total += count
    return total
