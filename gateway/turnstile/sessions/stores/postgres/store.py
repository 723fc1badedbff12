"""The PostgreSQL store. A read is one query, and a write is one call of the procedure in schema.sql."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from importlib.resources import files
from typing import Literal, TypeVar

import asyncpg

from turnstile.errors import StartError, StoreFull, Unavailable, Unsettled
from turnstile.sessions.stores.base import (
    PAGE,
    SLACK,
    TIMEOUT,
    Change,
    Place,
    Usage,
    cannot_work,
    check_format,
    needs_room,
)
from turnstile.sessions.stores.guard import SPARE_CONNECTIONS, Attempt, Fault, Guard
from turnstile.sessions.stores.postgres.errors import fault_of, is_lasting, non_postgres_answer
from turnstile.sessions.stores.postgres.pool import Pool
from turnstile.sessions.stores.postgres.url import Url
from turnstile.tasks import keep_running

_T = TypeVar("_T")

_CONNECTIONS = 16
_OLDEST_SERVER = 14
_SWEEP_EVERY = 60.0
_SWEEP_BATCH = 64
_ROOM = 2**20
"""A store that was full counts as having room again once it accepts a write of this many bytes."""

_PROCEDURE = "turnstile_write_1"
_WRITE = f"CALL {_PROCEDURE}($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)"
_LIVE = "FROM turnstile_entries JOIN turnstile_folders USING (folder) WHERE expires > now()"
_READ = f"""
SELECT (SELECT value {_LIVE} AND folder = place.folder AND name = place.name)
FROM unnest($1::bytea[], $2::bytea[]) WITH ORDINALITY AS place (folder, name, number) ORDER BY number
"""
_READ_FOLDER = f"SELECT name, value {_LIVE} AND folder = $1"
_SCAN = f"""
SELECT folder, extract(epoch FROM expires - now())::float8 FROM turnstile_folders
WHERE folder >= $1 AND folder < $2 AND expires > now() ORDER BY folder LIMIT {PAGE}
"""
_SIZE = "SELECT pg_total_relation_size('turnstile_folders') + pg_total_relation_size('turnstile_entries')"
_WAITING_FOR_STANDBY = (
    "SELECT true FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query_start < now() - $1::interval"
)
_SWEEP = f"""
WITH gone AS (
    DELETE FROM turnstile_folders WHERE folder = ANY (ARRAY(
        SELECT folder FROM turnstile_folders WHERE expires <= now()
        ORDER BY expires LIMIT {_SWEEP_BATCH} FOR UPDATE SKIP LOCKED
    )) RETURNING folder
), emptied AS (
    DELETE FROM turnstile_entries WHERE folder = ANY (ARRAY(SELECT folder FROM gone))
)
SELECT count(*) FROM gone
"""


class PostgresStore:
    def __init__(self, url: str, timeout: float = TIMEOUT, *, create: bool = True) -> None:
        self._create = create
        self._url = Url(url)
        self.location = self._url.location
        self._timeout = timeout
        self._guard = Guard(self.location, _CONNECTIONS, timeout, fault_of)
        self._pool = self._new_pool()
        self._was_full = self._was_silent = False
        self._sweeper: asyncio.Task[None] | None = None

    def _new_pool(self) -> Pool:
        return Pool(self._url, _CONNECTIONS + SPARE_CONNECTIONS, self._prepare)

    async def open(self) -> None:
        try:
            await self.read([])
        except Unavailable as unavailable:
            await self._check_that_it_may_come_up(unavailable.__cause__)
        self._sweeper = asyncio.create_task(keep_running(self._keep_sweeping))

    async def _check_that_it_may_come_up(self, error: BaseException | None) -> None:
        if isinstance(error, StartError):
            raise error from None
        if not getattr(error, "severity", None):  # Only PostgreSQL's own errors have one.
            for host, port in self._url.addresses:
                if answer := await non_postgres_answer(host, port, self._timeout):
                    wrong_server = ValueError(f"it is not PostgreSQL, and says {answer!r}")
                    raise cannot_work(self.location, wrong_server) from None
        if isinstance(error, Exception) and is_lasting(error, self._url):
            raise cannot_work(self.location, error) from None

    async def _prepare(self, connection: asyncpg.Connection) -> None:
        """Check the server's version and the store's format, and create the schema if a part is missing.

        The schema is not run otherwise, because the user may lack the right to create anything.
        """
        if connection.get_server_version().major < _OLDEST_SERVER:
            raise cannot_work(self.location, ValueError(f"it is older than PostgreSQL {_OLDEST_SERVER}"))
        has_tables, has_procedure = await connection.fetchval(
            f"SELECT (to_regclass('turnstile_format') IS NOT NULL, to_regproc('{_PROCEDURE}') IS NOT NULL)"
        )
        if has_tables:
            check_format(await connection.fetchval("SELECT version FROM turnstile_format"), self.location)
        elif not self._create:
            raise StartError(f"The database at {self.location} is not a Turnstile store.")
        if not (has_tables and has_procedure):
            await connection.execute(files(__package__).joinpath("schema.sql").read_text())

    async def _run(
        self,
        operation: Literal["read", "write"],
        work: Callable[[asyncpg.Connection, Attempt], Awaitable[_T]],
    ) -> _T:
        pool: Pool | None = None

        async def try_once(attempt: Attempt) -> _T:
            nonlocal pool
            pool = self._pool
            try:
                async with pool.connection() as connection:
                    result = await work(connection, attempt)
                    if not attempt.sent:
                        pool.check_role(connection)
                    return result
            except Exception as error:
                if fault_of(error) in (Fault.STALE, Fault.BROKEN):
                    self._replace(pool)
                raise

        try:
            return await self._guard.run(operation, try_once)
        except Unavailable as unavailable:
            if pool is self._pool and isinstance(unavailable.__cause__, TimeoutError):
                self._url.try_next_host_first()
                self._replace(self._pool)
            raise

    def _replace(self, pool: Pool) -> None:
        """Start a new pool. The address may lead to a new server now, while old connections do not."""
        if pool is self._pool:
            self._pool = self._new_pool()
            self._pool.met_primary = pool.met_primary
            pool.close()

    async def _fetch(self, query: str, *arguments: object) -> list[asyncpg.Record]:
        return await self._run("read", lambda connection, attempt: connection.fetch(query, *arguments))

    async def read(self, places: Sequence[Place]) -> list[bytes | None]:
        return [value for (value,) in await self._fetch(_READ, *_columns(places))]

    async def read_folder(self, folder: str) -> dict[str, bytes]:
        return {_text(name): value for name, value in await self._fetch(_READ_FOLDER, _key(folder))}

    async def write(
        self, changes: Sequence[Change], expect: Mapping[Place, bytes | None] | None = None
    ) -> bool:
        try:
            if self._was_full and needs_room(changes):
                await self._check_for_room()
            return await self._write(changes, expect or {})
        except StoreFull:
            self._was_full = True
            raise

    async def _check_for_room(self) -> None:
        """Raise `StoreFull` unless a large trial write succeeds.

        On a full disk a small write may still fit in an existing page. A turn could then take its lock and
        run, only to fail at its commit.
        """
        # With no `ttl`, the folder expires at once.
        await self._write([Change("room", put={"trial": os.urandom(_ROOM)})], {})
        self._was_full = False

    async def _write(self, changes: Sequence[Change], expect: Mapping[Place, bytes | None]) -> bool:
        arguments = _arguments(_one_for_each_folder(changes), expect)

        async def send(connection: asyncpg.Connection, attempt: Attempt) -> bool:
            if self._was_silent:
                await self._check_for_a_standby(connection)
            attempt.sent = True
            return bool(await connection.fetchval(_WRITE, *arguments))

        try:
            return await self._run("write", send)
        except Unsettled:
            self._was_silent = True
            raise

    async def _check_for_a_standby(self, connection: asyncpg.Connection) -> None:
        """Refuse to write while earlier commits are stuck waiting for a synchronous standby.

        Such a commit holds its connection on the server even after we have given up on it, and the server
        allows only a few connections.
        """
        if await connection.fetchval(_WAITING_FOR_STANDBY, timedelta(seconds=self._timeout / 2)):
            raise asyncpg.ObjectInUseError("Commits are waiting for a synchronous standby.")
        self._was_silent = False

    async def scan(self, prefix: str = "") -> AsyncIterator[dict[str, float]]:
        start, end = _key(prefix), _key(prefix) + b"\xff"  # UTF-8 never holds this byte.
        while page := await self._fetch(_SCAN, start, end):
            yield {_text(folder): life for folder, life in page}
            start = page[-1]["folder"] + b"\0"

    async def usage(self) -> Usage:
        ((size,),) = await self._fetch(_SIZE)
        return Usage(size, None)

    async def sweep(self) -> None:
        """Delete what has expired, a little at a time. Processes that sweep at once share the work."""
        while await self._run("write", lambda connection, attempt: connection.fetchval(_SWEEP)):
            pass

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            # Each connection is a process on the server, which allows only a few.
            self._pool.close_idle(_SWEEP_EVERY)
            with suppress(Unavailable):
                await self.sweep()

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self._pool.close()


def _one_for_each_folder(changes: Sequence[Change]) -> list[Change]:
    """Merge the changes to each folder into one with the same effect.

    The procedure does all the clears, then all the removals, then all the puts. Unmerged, two changes to one
    folder would be applied out of order.
    """
    merged: dict[str, Change] = {}
    for change in changes:
        earlier = merged.get(change.folder)
        if earlier is None or change.clear:
            merged[change.folder] = change
        else:
            kept = {name: value for name, value in earlier.put.items() if name not in change.remove}
            merged[change.folder] = replace(
                earlier,
                remove=[*earlier.remove, *change.remove],
                put={**kept, **change.put},
                ttl=max(earlier.ttl, change.ttl),
            )
    return list(merged.values())


def _arguments(changes: Sequence[Change], expect: Mapping[Place, bytes | None]) -> list[object]:
    """The arguments of the write procedure, in the order of its parameters."""
    put = {(change.folder, name): value for change in changes for name, value in change.put.items()}
    renewed = [change for change in changes if change.ttl or change.put]
    return [
        *_columns(expect),
        list(expect.values()),
        [_key(change.folder) for change in changes if change.clear],
        *_columns((change.folder, name) for change in changes for name in change.remove),
        *_columns(put),
        list(put.values()),
        [_key(change.folder) for change in renewed],
        [timedelta(seconds=change.ttl) for change in renewed],
        SLACK,
    ]


def _columns(places: Iterable[Place]) -> tuple[list[bytes], list[bytes]]:
    places = list(places)
    return [_key(folder) for folder, _ in places], [_key(name) for _, name in places]


def _key(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _text(key: bytes) -> str:
    return key.decode(errors="surrogatepass")
