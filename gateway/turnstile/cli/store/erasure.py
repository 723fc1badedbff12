"""Deleting in two steps, so that the operator can be asked in between. A full store allows all of it."""

import signal
from collections.abc import AsyncIterator

import typer

from turnstile.cli.errors import Failure
from turnstile.cli.store import progress
from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import CENSUS, Folder, Tally
from turnstile.cli.store.names import Names
from turnstile.sessions.stores import Change

_BATCH = 200


class Erasure:
    def __init__(self) -> None:
        self.tally = Tally()
        self._names = Names()

    async def mark(self, folders: AsyncIterator[Folder]) -> None:
        async for folder in folders:
            self._names.add(folder.name)
            self.tally[folder.group] += 1

    def confirm(self) -> None:
        """Raises `Failure` unless the operator agrees."""
        # asyncio's handler would put off a Ctrl-C until the question had been answered.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            if self.tally:
                typer.confirm("Erase them for good?", abort=True, err=True)
        except typer.Abort:
            raise Failure("Nothing was erased; answer y, or give --yes.") from None
        finally:
            signal.signal(signal.SIGINT, handler)

    async def run(self, store: Connection) -> None:
        with progress.bar("Erasing", self.tally.total()) as advance:
            # Pointers were marked last, and go first. If an interruption left one without its target,
            # nobody could tell whose it was.
            for names in self._names.last_first(_BATCH):
                await store.write([Change(name, clear=True) for name in names])
                advance(len(names))
        await store.write([Change(CENSUS, clear=True)])
        await store.sweep()
