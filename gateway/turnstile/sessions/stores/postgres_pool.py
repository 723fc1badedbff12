"""Connections to PostgreSQL.

asyncpg's own pool waits for the server when it takes back a connection whose call was cancelled, and so
hangs while the server is silent. This one cuts such a connection off, and never waits to take one back.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import asyncpg

from turnstile.sessions.stores.postgres_url import Url, unreadable

_CACHED_STATEMENTS = 16


class Pool:
    """Connections to one server. When the address may have come to lead to another, make a new pool."""

    def __init__(self, url: Url, size: int, prepare: Callable[[asyncpg.Connection], Awaitable[None]]) -> None:
        """`prepare` must succeed once before any connection is lent."""
        self._url = url
        self._prepare = prepare
        self._places = asyncio.Semaphore(size)
        self._idle: deque[tuple[asyncpg.Connection, float]] = deque()
        """Each with the time of its last use, the oldest first."""
        self._lent = 0
        self._returned = asyncio.Event()
        self._meeting = asyncio.Lock()
        self._met = self._closed = self._was_read_only = self._behind_a_pooler = False

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[asyncpg.Connection]:
        async with self._meeting:
            if not self._met:
                await self._meet()
        async with self._places:
            connection = await self._take()
            self._lent += 1
            try:
                yield connection
            except BaseException:
                connection.terminate()
                raise
            else:
                self._idle.append((connection, time.monotonic()))
            finally:
                self._lent -= 1
                self._returned.set()
                if self._closed:
                    self.close()

    def check_role(self, connection: asyncpg.Connection) -> None:
        """A former primary goes on answering reads. The server reports its role with each answer."""
        if _is_read_only(connection) and not self._was_read_only:
            raise asyncpg.ReadOnlySQLTransactionError("The server has become read-only.")

    def close_idle(self, seconds: float) -> None:
        while self._idle and self._idle[0][1] <= time.monotonic() - seconds:
            self._idle.popleft()[0].terminate()

    def close(self) -> None:
        """A connection that is in use closes when its call ends."""
        self._closed = True
        self.close_idle(0)

    async def _meet(self) -> None:
        connection = await self._connect(cached_statements=0)
        try:
            await self._prepare(connection)
            backend = await connection.fetchval("SELECT pg_backend_pid()")
            self._behind_a_pooler = backend != connection.get_server_pid()
            self._was_read_only = _is_read_only(connection)
            self._met = True
        finally:
            connection.terminate()

    async def _take(self) -> asyncpg.Connection:
        crowded = False
        while True:
            while self._idle:
                connection, _ = self._idle.pop()
                if not connection.is_closed():
                    return connection
            if crowded and self._lent:
                self._returned.clear()
                await self._returned.wait()
                continue
            try:
                # A pooler may give each call another session, which would not know a prepared statement.
                return await self._connect(0 if self._behind_a_pooler else _CACHED_STATEMENTS)
            except asyncpg.TooManyConnectionsError:
                if not (self._lent or self._idle):
                    raise
                crowded = True  # That is only load, so make do with the connections that we have.

    async def _connect(self, cached_statements: int) -> asyncpg.Connection:
        url = self._url
        must_choose = url.has_several_hosts and "target_session_attrs" not in url.options
        try:
            return await asyncpg.connect(
                url.for_the_driver(),
                timeout=None,  # The guard keeps the time. This would count the event loop's lag.
                statement_cache_size=cached_statements,
                target_session_attrs="read-write" if must_choose else None,
                server_settings={}
                if "application_name" in url.options
                else {"application_name": "turnstile"},
            )
        except (asyncpg.ClientConfigurationError, OSError):  # Some are ValueErrors too, and safe to show.
            raise
        except ValueError:
            raise unreadable() from None


def _is_read_only(connection: asyncpg.Connection) -> bool:
    settings = connection.get_settings()
    return any(
        getattr(settings, name, "") == "on" for name in ("in_hot_standby", "default_transaction_read_only")
    )
