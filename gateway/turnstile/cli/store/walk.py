"""Going through the data in a store that servers may be writing to.

One folder is read atomically, but the whole store is not. An export must never hold a folder without the
folders that it depends on. Those already exist when it is read, so it is enough to scan them later. That
gives this order:

    repeat         an `Idempotency-Key` must not answer for a turn that is missing
    response       a chain needs its earlier responses, and the conversation that it began in
    conversation   it needs its entry in the owner's listing
    all the rest
    reply          these pointers may dangle, and `Selection` needs them last

Responses depend on each other, and a scan can miss a new one but meet its successor. So they are scanned
again until no ancestor is missing.
"""

from collections.abc import AsyncIterator, Sequence

from turnstile.cli import terminal
from turnstile.cli.store.connection import StoreConnection
from turnstile.cli.store.folders import CLUES, Folder, Selection, is_data, kind_of
from turnstile.cli.store.names import Names

_RESPONSES, _THE_REST = "response:", ""
_ORDER = ("repeat:", _RESPONSES, "conversation:", _THE_REST, "reply:")

_Page = dict[str, float]
"""Folders' names, each with the seconds that it has left."""


class Walk:
    """One pass over a store, which gives each folder once. `label` is the text of its progress bar."""

    def __init__(self, store: StoreConnection, selection: Selection | None, label: str) -> None:
        self._store = store
        self._selection = selection
        self._label = label
        self._seen = Names()
        self._ancestors = Names()

    async def contents(self) -> AsyncIterator[Folder]:
        async for page in self._selected():
            async for name, values in self._store.read_folders(list(page)):
                if values:  # Otherwise it has been deleted since the scan.
                    folder = Folder(name, page[name], values)
                    self._ancestors.add(*folder.ancestors)
                    yield folder

    async def outlines(self) -> AsyncIterator[Folder]:
        """Like `contents`, but far quicker: each folder has only the value that decides its `group`."""
        async for page in self._selected():
            gaps = await self._store.read([(name, "gap") for name in page if kind_of(name) == "response"])
            for name, ttl in page.items():
                yield Folder(name, ttl, gaps.get(name, {}))

    async def _selected(self) -> AsyncIterator[_Page]:
        total = await self._count() if terminal.shows_progress() else None
        with terminal.progress(self._label, total) as advance:
            async for page in self._in_order():
                yield {name: page[name] for name in await self._select(list(page))}
                advance(len(page))

    async def _count(self) -> int:
        return sum([sum(map(is_data, page)) async for page in self._store.scan()])

    async def _in_order(self) -> AsyncIterator[_Page]:
        for prefix in _ORDER:
            async for page in self._store.scan(prefix):
                yield {name: page[name] for name in page if _place(name) == prefix and self._seen.add(name)}
            again = prefix == _RESPONSES
            while again:
                again = False
                async for page in self._store.scan(prefix):
                    if missed := [name for name in page if name in self._ancestors and self._seen.add(name)]:
                        again = True
                        yield {name: page[name] for name in missed}

    async def _select(self, names: Sequence[str]) -> Sequence[str]:
        if self._selection is None:
            return names
        found = await self._store.read([(name, "owner") for name in names])
        unmarked = [name for name in names if name not in found and kind_of(name) in CLUES]
        found |= await self._store.read([(name, CLUES[kind_of(name)]) for name in unmarked])
        return [name for name in names if self._selection.takes(name, found.get(name, {}))]


def _place(name: str) -> str | None:
    """The entry of `_ORDER` under which a folder is scanned. None for a folder that is not data."""
    prefix = f"{kind_of(name)}:"
    return prefix if prefix in _ORDER else _THE_REST if is_data(name) else None
