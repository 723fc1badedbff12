"""The embedded store. Every process on the machine may share its file."""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from turnstile.errors import StartError, Unavailable
from turnstile.sessions.stores.base import FORMAT, SLACK, TIMEOUT, Change, Health, Place, check_format
from turnstile.tasks import keep_running

T = TypeVar("T")

_SWEEP_EVERY = 60.0
_SWEEP_BATCH = 64

_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS folders (folder TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS folders_by_expiry ON folders (expires);
CREATE TABLE IF NOT EXISTS entries (
    folder TEXT NOT NULL REFERENCES folders ON DELETE CASCADE,
    name TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (folder, name)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_LIVE = "FROM entries JOIN folders USING (folder) WHERE folder = ? AND expires > ?"


class _Connection:
    """A connection and the one thread that uses it."""

    def __init__(self, path: Path, health: Health) -> None:
        self._path = path
        self._health = health
        self._thread = ThreadPoolExecutor(1, "turnstile-sqlite")
        self._db: sqlite3.Connection | None = None

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            result = await asyncio.wrap_future(self._thread.submit(self._run, work, time.monotonic()))
        except (sqlite3.Error, TimeoutError) as error:
            raise self._health.failed(error) from error
        self._health.worked()
        return result

    def _run(self, work: Callable[[sqlite3.Connection], T], asked: float) -> T:
        if time.monotonic() - asked > TIMEOUT:
            raise TimeoutError("the database is busy")  # Or each in the queue would wait its own full time.
        if self._db is None:
            self._db = sqlite3.connect(self._path, timeout=TIMEOUT, isolation_level=None)
            self._db.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL;"
            )
        return work(self._db)

    async def close(self) -> None:
        if self._db is not None:
            await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown(wait=False)


class SqliteStore:
    def __init__(self, path: Path) -> None:
        path = path.expanduser().absolute()
        self.location = str(path)
        self._path = path
        # In WAL mode a read never waits for a write, unless the two share a thread.
        self._reader = _Connection(path, Health(self.location))
        self._writer = _Connection(path, Health(self.location))
        self._sweeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await asyncio.to_thread(self._create)
        except (OSError, sqlite3.Error) as error:
            raise StartError(
                f"The store at {self.location} cannot be opened ({error}); "
                "set TURNSTILE_STORE to another place, or to none."
            ) from None
        self._sweeper = asyncio.create_task(keep_running(self._keep_sweeping))

    def _create(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)  # SQLite gives its WAL the mode of this file.
        with self._alone(), closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            check_format(version, self.location)
            if version < FORMAT:
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;" + _TABLES)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """API processes start together, and the switch to WAL fails at once if another is making it."""
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    async def read(self, places: Sequence[Place]) -> list[bytes | None]:
        def read_all(db: sqlite3.Connection) -> list[bytes | None]:
            with _transaction(db, "DEFERRED"):
                return [_value(db, place) for place in places]

        return await self._reader.run(read_all)

    async def read_folder(self, folder: str) -> dict[str, bytes]:
        return await self._reader.run(
            lambda db: dict(db.execute(f"SELECT name, value {_LIVE}", (folder, time.time())))
        )

    async def write(
        self, changes: Sequence[Change], expect: Mapping[Place, bytes | None] | None = None
    ) -> bool:
        def write_all(db: sqlite3.Connection) -> bool:
            with _transaction(db, "IMMEDIATE"):
                if any(_value(db, place) != value for place, value in (expect or {}).items()):
                    return False
                for change in changes:
                    _apply(db, change)
            return True

        return await self._writer.run(write_all)

    async def sweep(self) -> None:
        """Delete what has expired, and give the space back to the file system, a little at a time."""
        while await self._writer.run(_sweep_some):
            pass

    async def _keep_sweeping(self) -> None:
        while True:
            with suppress(Unavailable):
                await self.sweep()
            await asyncio.sleep(_SWEEP_EVERY)

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        await self._reader.close()
        await self._writer.close()


@contextmanager
def _transaction(db: sqlite3.Connection, mode: str) -> Iterator[None]:
    db.execute(f"BEGIN {mode}")
    with db:
        yield


def _value(db: sqlite3.Connection, place: Place) -> bytes | None:
    row = db.execute(f"SELECT value {_LIVE} AND name = ?", (place[0], time.time(), place[1])).fetchone()
    return row[0] if row else None


def _apply(db: sqlite3.Connection, change: Change) -> None:
    folder, now = change.folder, time.time()
    db.execute("DELETE FROM folders WHERE folder = ? AND (? OR expires <= ?)", (folder, change.clear, now))
    db.executemany(
        "DELETE FROM entries WHERE folder = ? AND name = ?", [(folder, name) for name in change.remove]
    )
    if change.put:
        db.execute("INSERT OR IGNORE INTO folders VALUES (?, 0)", (folder,))
        db.executemany(
            "REPLACE INTO entries VALUES (?, ?, ?)", [(folder, *entry) for entry in change.put.items()]
        )
    db.execute(
        "UPDATE folders SET expires = ? WHERE folder = ? AND expires < ?",
        (now + change.ttl * SLACK, folder, now + change.ttl),
    )


def _sweep_some(db: sqlite3.Connection) -> bool:
    """True if there is more to do."""
    expired = "SELECT folder FROM folders WHERE expires <= ? LIMIT ?"
    if db.execute(f"DELETE FROM folders WHERE folder IN ({expired})", (time.time(), _SWEEP_BATCH)).rowcount:
        return True
    (free,) = db.execute("PRAGMA freelist_count").fetchone()
    db.executescript("PRAGMA incremental_vacuum(1024)")
    if 0 < db.execute("PRAGMA freelist_count").fetchone()[0] < free:
        return True
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # Deleted text lingers in the WAL until now.
    return False
