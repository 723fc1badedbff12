"""A pool of connections to PostgreSQL.

When asyncpg's own pool takes back a connection whose call was cancelled, it waits for the server, and so it
hangs while the server is silent. This pool closes such a connection at once, and never waits to take one
back.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import asyncpg

from turnstile.sessions.stores.base import unreadable
from turnstile.sessions.stores.postgres.url import Url

_CACHED_STATEMENTS = 16


class Pool:
    """Connections to one server. If the address may now lead to a different server, make a new pool."""

    def __init__(self, url: Url, size: int, prepare: Callable[[asyncpg.Connection], Awaitable[None]]) -> None:
        """`prepare` must succeed once before any connection is lent."""
        self._url = url
        self._prepare = prepare
        self._slots = asyncio.Semaphore(size)
        self._idle: deque[tuple[asyncpg.Connection, float]] = deque()
        """The idle connections, each with the time of its last use, oldest first."""
        self._busy = 0
        """How many connections are lent, or are being made."""
        self._less_busy = asyncio.Event()
        self._setting_up = asyncio.Lock()
        self._is_set_up = self._closed = self._behind_a_pooler = False
        self.met_primary = False
        """Whether we have reached a primary. Until we have, a standby will do, as for an export.

        Once we have, an answer from a standby means that there has been a failover.
        """

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[asyncpg.Connection]:
        async with self._setting_up:
            if not self._is_set_up:
                await self._set_up()
        async with self._slots:
            connection = await self._take()
            with self._counted():
                try:
                    yield connection
                except asyncpg.PostgresError:  # The server answered, so the connection is not in mid-call.
                    raise
                except BaseException:
                    connection.terminate()
                    raise
                finally:
                    self._idle.append((connection, time.monotonic()))
                    if self._closed:
                        self.close()

    def check_role(self, connection: asyncpg.Connection) -> None:
        """Raise if the server is no longer the primary. It would still answer reads, perhaps with old data.

        This costs no query, because the server reports a change of role along with its answers.
        """
        if _is_read_only(connection) and self.met_primary:
            raise asyncpg.ReadOnlySQLTransactionError("The server has become read-only.")

    def close_idle(self, seconds: float) -> None:
        while self._idle and self._idle[0][1] <= time.monotonic() - seconds:
            self._idle.popleft()[0].terminate()

    def close(self) -> None:
        """Close the idle connections now, and each of the others when its call ends."""
        self._closed = True
        self.close_idle(0)

    async def _set_up(self) -> None:
        """Run `prepare` on a first connection, and learn the server's role and whether it has a pooler."""
        connection = await self._connect(cached_statements=0)
        try:
            await self._prepare(connection)
            backend = await connection.fetchval("SELECT pg_backend_pid()")
            self._behind_a_pooler = backend != connection.get_server_pid()
            self.met_primary |= not _is_read_only(connection)
            await connection.close()
            self._is_set_up = True
        finally:
            connection.terminate()

    async def _take(self) -> asyncpg.Connection:
        crowded = False
        while True:
            while self._idle:
                connection, _ = self._idle.pop()
                if not connection.is_closed():
                    return connection
            if crowded and self._busy:
                self._less_busy.clear()
                await self._less_busy.wait()
                continue
            try:
                with self._counted():
                    # A pooler may run each call in a different session, which lacks our prepared statements.
                    return await self._connect(0 if self._behind_a_pooler else _CACHED_STATEMENTS)
            except asyncpg.TooManyConnectionsError:
                if not (self._busy or self._idle):
                    raise
                crowded = True  # The server is up but busy, so wait for one of our own connections.

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._less_busy.set()

    async def _connect(self, cached_statements: int) -> asyncpg.Connection:
        try:
            # The guard times each call. The driver's own timeout would count the event loop's lag.
            return await asyncpg.connect(
                self._url.for_the_driver(), timeout=math.inf, statement_cache_size=cached_statements
            )
        except (asyncpg.ClientConfigurationError, OSError):
            # Some of these are also ValueErrors, but their messages are safe to show.
            raise
        except ValueError:
            raise unreadable() from None


def _is_read_only(connection: asyncpg.Connection) -> bool:
    settings = connection.get_settings()
    return any(
        getattr(settings, name, "") == "on" for name in ("in_hot_standby", "default_transaction_read_only")
    )
