"""What a destination has and its source does not: after an earlier copy, what has been deleted since."""

from collections.abc import AsyncIterator

from turnstile.cli.store import walk
from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import EDITION, SHARED, Folder
from turnstile.cli.store.names import Names
from turnstile.cli.store.selection import Selection
from turnstile.sessions.stores import Change

_BATCH = 32


class Pruning:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._in_source = Names()
        self._shared = Names()

    async def noting(self, copied: AsyncIterator[Folder]) -> AsyncIterator[Folder]:
        async for folder in copied:
            self._in_source.add(folder.name)
            if folder.kind in SHARED:
                self._shared.add(folder.name)
            yield folder

    async def surplus(self, destination: Connection) -> AsyncIterator[Folder]:
        async for folder in walk.outlines(destination, self._selection, "Comparing"):
            if folder.name not in self._in_source:
                yield folder

    async def trim(self, source: Connection, destination: Connection) -> None:
        """A deleted response or conversation also has values in the folders that it shared."""
        for names in self._shared.last_first(_BATCH):
            kept = {name: set(values) async for name, values in source.read_folders(names)}
            changes = [
                Change(name, remove=[*surplus, EDITION])
                async for name, values in destination.read_folders(names)
                if (surplus := values.keys() - kept[name])
            ]
            await destination.write(changes)
