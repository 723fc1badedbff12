"""A store, as a command sees it: every way in which a call can go wrong is a `Failure` that names it."""

import asyncio
import logging
import re
import sqlite3
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from turnstile import settings
from turnstile.cli.errors import Failure, sentence
from turnstile.errors import StoreFull, Unavailable
from turnstile.sessions.stores import Change, Place, Store, open_store
from turnstile.sessions.stores.base import Usage, described
from turnstile.sessions.stores.postgres import PostgresStore
from turnstile.sessions.stores.sqlite import SqliteStore

_TIMEOUT = 60.0
_READS_AT_ONCE = 32
_SQLITE = "sqlite:///"


class StoreConnection:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.location = store.location

    async def scan(self, prefix: str = "") -> AsyncIterator[dict[str, float]]:
        with self._reaching():
            async for page in self._store.scan(prefix):
                yield page

    async def read(self, places: Sequence[Place]) -> dict[str, dict[str, bytes]]:
        """The values of those places that have one, by folder."""
        with self._reaching():
            values = await self._store.read(places) if places else []
        found: dict[str, dict[str, bytes]] = {}
        for (folder, name), value in zip(places, values, strict=True):
            if value is not None:
                found.setdefault(folder, {})[name] = value
        return found

    async def read_folders(self, names: Sequence[str]) -> AsyncIterator[tuple[str, dict[str, bytes]]]:
        """Each name with its values. Only a few are held at a time, as one folder can be very large."""
        for start in range(0, len(names), _READS_AT_ONCE):
            some = names[start : start + _READS_AT_ONCE]
            with self._reaching():
                found = await asyncio.gather(*map(self._store.read_folder, some))
            for name, values in zip(some, found, strict=True):
                yield name, values

    async def write(
        self, changes: Sequence[Change], expect: Mapping[Place, bytes | None] | None = None
    ) -> bool:
        with self._reaching():
            return await self._store.write(changes, expect)

    async def usage(self) -> Usage:
        with self._reaching():
            return await self._store.usage()

    async def sweep(self) -> None:
        """Purge old data. Until then a database keeps expired rows, and SQLite's files keep deleted ones."""
        if isinstance(self._store, SqliteStore | PostgresStore):
            with self._reaching():
                await self._store.sweep()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except StoreFull:
            raise Failure(f"The store at {self.location} is full; make room and run this again.") from None
        except Unavailable as error:
            cause = described(error.__cause__ if isinstance(error.__cause__, Exception) else TimeoutError())
            raise Failure(f"The store at {self.location} is unavailable: {cause}.") from None


@asynccontextmanager
async def connect(url: str | None, *, create: bool = False) -> AsyncIterator[StoreConnection]:
    """Open the store at `url`, or without one the store that a server would use."""
    url = settings.load().store if url is None else url
    if url == "none":
        raise Failure("The setting store is none, so nothing is stored; name a store with --store.")
    if not re.match(r"sqlite:///.|(valkey|redis)s?://|postgres(ql)?://", url):
        raise Failure("A store's URL should be sqlite:///PATH, postgresql://HOST/NAME or valkey://HOST.")
    if url.startswith(_SQLITE):
        _check_file(Path(url.removeprefix(_SQLITE)), create)
    with _without_logs():
        store = await open_store(url, timeout=_TIMEOUT, create=create)
        try:
            connection = StoreConnection(store)
            await connection.read([("probe", "probe")])  # Opening succeeds even if the store is down.
            yield connection
        finally:
            await store.close()


def _check_file(path: Path, create: bool) -> None:
    """Without this check, opening would create a store at a mistyped path, or in another program's file."""
    try:
        path = path.expanduser().absolute()
        if not path.exists() or not path.stat().st_size:
            if create:
                return
            raise Failure(f"There is no store at {path}.")
        with closing(sqlite3.connect(path, timeout=_TIMEOUT)) as db:
            tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    except (OSError, RuntimeError, sqlite3.Error) as error:
        raise Failure(f"The store at {path} cannot be opened: {sentence(error)}") from None
    if not tables >= {"folders", "entries"}:
        raise Failure(f"The database at {path} is not a Turnstile store.")


@contextmanager
def _without_logs() -> Iterator[None]:
    """A store logs its errors for a server's sake. A command reports them too, so they would show twice."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
