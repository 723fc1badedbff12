"""The embedded store. Every process on the machine may share its file.

Each statement releases the GIL, and on a busy server it takes milliseconds to get the GIL back. So a write
uses few statements, however many folders it renews.
"""

import asyncio
import errno
import fcntl
import json
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Literal, TypeVar

from turnstile.errors import StartError, Unavailable
from turnstile.sessions.stores.base import (
    FORMAT,
    PAGE,
    SLACK,
    TIMEOUT,
    Change,
    Place,
    Usage,
    check_format,
    needs_room,
)
from turnstile.sessions.stores.guard import Attempt, Fault, Guard
from turnstile.tasks import keep_running

T = TypeVar("T")

_SWEEP_EVERY = 60.0
_SWEEP_BATCH = 64
_QUEUED = 16
"""How many calls may be queued at a connection's thread, so that it has work while the event loop is busy."""
_RESERVE = 16 * 2**20
_ROOM_TO_OPEN = 2**16
"""The free bytes needed to open the store. Even a read needs the WAL's index, which is a file."""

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

    def __init__(self, path: Path, operation: Literal["read", "write"], timeout: float) -> None:
        self._path = path
        self._operation = operation
        self._timeout = timeout
        self._guard = Guard(str(path), _QUEUED, None, _fault_of)
        self._thread = ThreadPoolExecutor(1, "turnstile-sqlite")
        self._db: sqlite3.Connection | None = None
        self._locked_at = 0.0
        self._closed = False

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        async def on_the_thread(attempt: Attempt) -> T:
            if self._closed:
                raise sqlite3.ProgrammingError("it has been closed")
            return await asyncio.wrap_future(self._thread.submit(self._run, work, time.monotonic()))

        return await self._guard.run(self._operation, on_the_thread)

    def _run(self, work: Callable[[sqlite3.Connection], T], asked: float) -> T:
        if asked < self._locked_at:
            # An earlier call timed out on the lock while this one was queued. Fail at once, or each queued
            # call would wait out a whole timeout in turn.
            raise TimeoutError("the database is locked")
        if self._db is None:
            self._db = sqlite3.connect(self._path, timeout=self._timeout / 2, isolation_level=None)
            self._db.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL;"
            )
        seen = None
        while True:
            try:
                return work(self._db)
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                    raise
                # SQLite's lock is not fair, so under load a call can miss it many times. Give up only if no
                # other process has committed since the last try.
                if seen == (seen := self._db.execute("PRAGMA data_version").fetchone()):
                    self._locked_at = time.monotonic()
                    raise TimeoutError("the database is locked") from error

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._db is not None:
            await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown(wait=False)


class _Reserve:
    """Disk space that is set aside, in a file beside the store, so that deletes work on a full disk.

    A delete writes to the WAL, so it needs room too. All processes share the file, so even one that starts on
    a full disk can delete.
    """

    def __init__(self, store: Path) -> None:
        self._file = store.with_name(f"{store.name}-reserve")
        self._size = min(_RESERVE, shutil.disk_usage(store.parent).total // 8)

    def hold(self) -> None:
        """Allocate the reserve if it is missing. Raises `OSError` if the disk is nearly full, or would be."""
        file = os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            missing = max(self._size - os.fstat(file).st_size, 0)
            if self._free() < missing + self._size / 8:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if missing:
                os.posix_fallocate(file, 0, self._size)
        finally:
            os.close(file)

    def release(self) -> None:
        self._file.unlink(missing_ok=True)

    def close(self) -> None:
        """Delete the file, unless the disk is too full for the next process to create it again.

        A process that is still running creates it again at its next write of new data.
        """
        with suppress(OSError):
            if self._free() > self._size:
                self.release()

    def _free(self) -> int:
        return shutil.disk_usage(self._file.parent).free


class SqliteStore:
    def __init__(self, path: Path, timeout: float = TIMEOUT) -> None:
        path = path.expanduser().absolute()
        self.location = str(path)
        self._path = path
        # In WAL mode a read never waits for a write, unless the two share a thread.
        self._reader = _Connection(path, "read", timeout)
        self._writer = _Connection(path, "write", timeout)
        self._reserve: _Reserve | None = None
        self._sweeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await asyncio.to_thread(self._create)
            # A read creates the WAL's index. Do that now, because a full disk would have no room for it.
            await self.read([("probe", "probe")])
        except (OSError, sqlite3.Error, Unavailable) as error:
            await self.close()
            raise StartError(
                f"The store at {self.location} cannot be opened ({error.__cause__ or error}); "
                "set TURNSTILE_STORE to another place, or to none."
            ) from None
        self._sweeper = asyncio.create_task(keep_running(self._keep_sweeping))

    def _create(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)  # SQLite gives its WAL the mode of this file.
        self._reserve = _Reserve(self._path)
        if shutil.disk_usage(self._path.parent).free < _ROOM_TO_OPEN:
            self._reserve.release()
        with self._exclusive(), closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            check_format(version, self.location)
            if version < FORMAT:
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;" + _TABLES)
        with suppress(OSError):
            self._reserve.hold()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Lock out other processes. They start together, and two switches to WAL at once would fail."""
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    async def read(self, places: Sequence[Place]) -> list[bytes | None]:
        return await self._reader.run(lambda db: _values(db, places))

    async def read_folder(self, folder: str) -> dict[str, bytes]:
        return await self._reader.run(
            lambda db: dict(db.execute(f"SELECT name, value {_LIVE}", (folder, time.time())))
        )

    async def write(
        self, changes: Sequence[Change], expect: Mapping[Place, bytes | None] | None = None
    ) -> bool:
        def write_all(db: sqlite3.Connection) -> bool:
            db.execute("BEGIN IMMEDIATE")
            with db:
                if expect and _values(db, list(expect)) != list(expect.values()):
                    return False
                _apply(db, changes)
            return True

        return await self._writer.run(lambda db: self._with_room(db, write_all, needs_room(changes)))

    def _with_room(self, db: sqlite3.Connection, work: Callable[[sqlite3.Connection], T], grows: bool) -> T:
        """Run `work`, which either `grows` the store with new data, or finishes or deletes something.

        New data is refused before the disk is quite full. Other work is given the reserve if it runs out of
        room.
        """
        if grows and self._reserve:
            self._reserve.hold()
        try:
            return work(db)
        except sqlite3.Error as error:
            if grows or not self._reserve or _fault_of(error) is not Fault.FULL:
                raise
        self._reserve.release()
        _empty_the_wal(db)
        # Overwriting deleted data would need as much room again in the WAL. So skip that, and leave it to the
        # sweep to truncate the freed pages away.
        with _pragma(db, "secure_delete", "FAST"):
            return work(db)

    async def scan(self, prefix: str = "") -> AsyncIterator[dict[str, float]]:
        query = "SELECT folder, expires - ?3 FROM folders WHERE folder >= ?1 AND folder < ?2 AND expires > ?3"

        def page_from(db: sqlite3.Connection) -> dict[str, float]:
            bounds = start, prefix + "\U0010ffff", time.time()
            return dict(db.execute(f"{query} ORDER BY folder LIMIT {PAGE}", bounds))

        start = prefix
        while page := await self._reader.run(page_from):
            yield page
            start = max(page) + "\x01"

    async def usage(self) -> Usage:
        def measure(db: sqlite3.Connection) -> Usage:
            size = sum(
                file.stat().st_size for file in (self._path, Path(f"{self._path}-wal")) if file.exists()
            )
            return Usage(size, size + shutil.disk_usage(self._path.parent).free)

        return await self._reader.run(measure)

    async def sweep(self) -> None:
        """Delete what has expired, and give the space back to the file system, a little at a time."""
        while await self._writer.run(lambda db: self._with_room(db, _sweep_some, grows=False)):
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
        if self._reserve:
            self._reserve.close()


def _fault_of(error: Exception) -> Fault | None:
    match error:
        case sqlite3.Error(sqlite_errorname="SQLITE_FULL" | "SQLITE_IOERR_SHMSIZE"):
            return Fault.FULL
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return Fault.FULL
        case sqlite3.Error() | OSError():
            return Fault.REFUSED
    return None


@contextmanager
def _pragma(db: sqlite3.Connection, name: str, value: str | int) -> Iterator[None]:
    (before,) = db.execute(f"PRAGMA {name}").fetchone()
    db.execute(f"PRAGMA {name} = {value}")
    try:
        yield
    finally:
        db.execute(f"PRAGMA {name} = {before}")


def _values(db: sqlite3.Connection, places: Sequence[Place]) -> list[bytes | None]:
    rows = db.execute(
        "SELECT place.key, entries.value FROM json_each(?) AS place CROSS JOIN entries CROSS JOIN folders "
        "USING (folder) WHERE folder = json_extract(place.value, '$[0]') "
        "AND name = json_extract(place.value, '$[1]') AND expires > ?",
        (json.dumps(places), time.time()),
    )
    return list(map(dict(rows).get, range(len(places))))


def _apply(db: sqlite3.Connection, changes: Sequence[Change]) -> None:
    now = time.time()
    for (only_renews, ttl), group in groupby(changes, lambda change: (change.only_renews, change.ttl)):
        if only_renews:
            db.execute(
                "UPDATE folders SET expires = ? WHERE folder IN (SELECT value FROM json_each(?)) "
                "AND expires > ? AND expires < ?",
                (now + ttl * SLACK, json.dumps([change.folder for change in group]), now, now + ttl),
            )
        else:
            for change in group:
                _change(db, change, now)


def _change(db: sqlite3.Connection, change: Change, now: float) -> None:
    folder = change.folder
    db.execute("DELETE FROM folders WHERE folder = ? AND (? OR expires <= ?)", (folder, change.clear, now))
    if change.remove:
        db.execute(
            "DELETE FROM entries WHERE folder = ? AND name IN (SELECT value FROM json_each(?))",
            (folder, json.dumps(list(change.remove))),
        )
    lifetime = now + change.ttl * SLACK, folder, now + change.ttl
    if change.put:
        db.execute(
            "INSERT INTO folders VALUES (?2, ?1) ON CONFLICT (folder) DO UPDATE SET expires = ?1 "
            "WHERE expires < ?3",
            lifetime,
        )
        db.executemany(
            "REPLACE INTO entries VALUES (?, ?, ?)", [(folder, *entry) for entry in change.put.items()]
        )
    elif change.ttl:
        db.execute("UPDATE folders SET expires = ? WHERE folder = ? AND expires < ?", lifetime)


def _sweep_some(db: sqlite3.Connection) -> bool:
    """Do one short step of a sweep. Returns True if there is more to do."""
    expired = "SELECT folder FROM folders WHERE expires <= ? LIMIT ?"
    if db.execute(f"DELETE FROM folders WHERE folder IN ({expired})", (time.time(), _SWEEP_BATCH)).rowcount:
        return True
    (free,) = db.execute("PRAGMA freelist_count").fetchone()
    db.executescript("PRAGMA incremental_vacuum(1024)")
    if 0 < db.execute("PRAGMA freelist_count").fetchone()[0] < free:
        return True
    _empty_the_wal(db)  # Deleted text stays in the WAL until it is emptied.
    return False


def _empty_the_wal(db: sqlite3.Connection) -> None:
    """Checkpoint and truncate the WAL, but wait only briefly for readers.

    The checkpoint blocks writers while it waits, and a backup can read for a long time.
    """
    with _pragma(db, "busy_timeout", 20):
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
