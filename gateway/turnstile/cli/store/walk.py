"""Going through the data in a store that servers may be writing to.

A folder is read all at once, but the store is not. So each kind of folder is scanned only after those that
depend on it have been read, and whatever they depend on is there by then:

    repeat         an `Idempotency-Key` must not answer for a turn that is missing
    response       a chain needs its earlier responses, and the conversation that it began in
    conversation   it needs its line in the owner's listing
    all the rest
    reply          these pointers may dangle, and `Selection` needs them last

Responses depend on each other, and a scan can miss a new one but meet its successor. So they are scanned
again until no ancestor is missing.
"""

from collections.abc import AsyncIterator, Sequence

from turnstile.cli import terminal
from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import CLUES, Folder, Selection, is_data, kind_of
from turnstile.cli.store.names import Names

_RESPONSES, _THE_REST = "response:", ""
_ORDER = ("repeat:", _RESPONSES, "conversation:", _THE_REST, "reply:")

_Page = dict[str, float]
"""Folders' names, each with the seconds that it has left."""


class Walk:
    """One pass, which gives each folder once. The `label` is that of its progress bar."""

    def __init__(self, store: Connection, selection: Selection | None, label: str) -> None:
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
        """Each folder with only the value that tells its group, which is far quicker."""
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
    """In `_ORDER`."""
    prefix = f"{kind_of(name)}:"
    return prefix if prefix in _ORDER else _THE_REST if is_data(name) else None
