"""A shared store in memory: Valkey or Redis. A write is one Lua script.

A folder is the hash `turnstile:FOLDER`, and the string `turnstile:format` holds the format's version.
"""

import asyncio
import math
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar, cast
from urllib.parse import parse_qs, urlsplit

from redis import AuthenticationError, InvalidResponse, ReadOnlyError, RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError, OutOfMemoryError

from turnstile.errors import StartError, Unavailable
from turnstile.sessions.stores.base import (
    FORMAT,
    PAGE,
    SLACK,
    TIMEOUT,
    Change,
    Place,
    Usage,
    cannot_work,
    check_format,
    needs_room,
    unreadable,
)
from turnstile.sessions.stores.guard import SPARE_CONNECTIONS, Attempt, Fault, Guard

_T = TypeVar("_T")

_PREFIX = "turnstile:"
_FORMAT_KEY = f"{_PREFIX}format"
_CONNECTIONS = 32

# KEYS: the folder of each expectation, then of each change. ARGV: as `write` lays it out.
_WRITE = """
local at = 0
local function take() at = at + 1; return ARGV[at] end
local expectations = tonumber(take())
for key = 1, expectations do
    local name, present, value = take(), take(), take()
    if redis.call('HGET', KEYS[key], name) ~= (present == '1' and value) then return 0 end
end
for key = expectations + 1, #KEYS do
    if take() == '1' then redis.call('UNLINK', KEYS[key]) end
    for _ = 1, tonumber(take()) do redis.call('HDEL', KEYS[key], take()) end
    for _ = 1, tonumber(take()) do redis.call('HSET', KEYS[key], take(), take()) end
    local least, renewed = tonumber(take()), take()
    if redis.call('PTTL', KEYS[key]) < least then redis.call('PEXPIRE', KEYS[key], renewed) end
end
return 1
"""
# A script and not MULTI, because inside MULTI a Redis that is out of memory refuses even reads.
_READ = """#!lua flags=no-writes
local values = {}
for at, key in ipairs(KEYS) do values[at] = redis.call('HGET', key, ARGV[at]) end
return values
"""
# With a shebang, a server that is out of memory refuses or runs the whole script, and never stops halfway.
_IF_THERE_IS_ROOM, _EVEN_IF_FULL = "#!lua", "#!lua flags=allow-oom"

# This script fails on any server that could not run `_WRITE`: a cluster, a Sentinel, an old Redis, or one
# whose user may not run scripts. It names no key, because a cluster's error would then be about hash slots.
_TRIAL = "#!lua flags=no-writes,no-cluster\nreturn 1"

_TEMPORARY = re.compile("BUSY|MASTERDOWN|link with master is down|max number of clients", re.IGNORECASE)
"""Matches the errors of a server that is only temporarily unable to serve."""


class ValkeyStore:
    def __init__(self, url: str, timeout: float = TIMEOUT) -> None:
        self._url = re.sub("^valkey", "redis", url)
        try:
            parts = urlsplit(url)
            self._client = self._new_client()
            self._client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
            options = "".join(parse_qs(parts.query, keep_blank_values=True))
        except (ValueError, TypeError, RedisError):
            raise unreadable() from None
        if "@" in parts.path + parts.fragment + options:
            # An unescaped character in the password ended the host early.
            raise unreadable()
        self._timeout = timeout
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._guard = Guard(self.location, _CONNECTIONS, timeout, _fault_of)
        self._checked = False
        self._met_primary = False
        """Whether we have reached a primary. Until we have, a replica will do, as for an export.

        Once we have, an answer from a replica means that there has been a failover.
        """

    def _new_client(self) -> Redis:
        pool = BlockingConnectionPool.from_url(
            self._url,
            max_connections=_CONNECTIONS + SPARE_CONNECTIONS,
            retry=Retry(NoBackoff(), 0),  # A write that may have happened must not be sent again unasked.
            # The guard times each call. The driver's own timeouts would count the event loop's lag.
            timeout=None,
            socket_timeout=None,
            socket_connect_timeout=None,
        )
        pool.connection_kwargs["decode_responses"] = (
            False  # A URL may be shared with a program that wants text.
        )
        return Redis.from_pool(pool)

    async def open(self) -> None:
        try:
            await self.read([])
        except Unavailable as unavailable:
            error = unavailable.__cause__
            if isinstance(error, StartError):
                raise error from None
            if isinstance(error, Exception) and _is_lasting(error):
                raise cannot_work(self.location, error) from None
            if await _has_tls_mismatch(self._url, self._timeout):
                mismatch = ValueError("valkeys:// is for a port with TLS, and valkey:// for one without")
                raise cannot_work(self.location, mismatch) from None

    async def _run(
        self, operation: Literal["read", "write"], work: Callable[[Redis, Attempt], Awaitable[_T]]
    ) -> _T:
        client: Redis | None = None

        async def try_once(attempt: Attempt) -> _T:
            nonlocal client
            client = self._client
            try:
                if not self._checked:
                    await self._check(client)
                return await work(client, attempt)
            except (RedisError, OSError) as error:
                if _fault_of(error) in (Fault.STALE, Fault.BROKEN):
                    self._replace(client)
                raise
            finally:
                if client is not self._client:
                    await client.connection_pool.disconnect(inuse_connections=False)

        try:
            return await self._guard.run(operation, try_once)
        except Unavailable as unavailable:
            if client and isinstance(unavailable.__cause__, TimeoutError):
                self._replace(client)
                await client.connection_pool.disconnect(inuse_connections=False)
            raise

    def _replace(self, client: Redis) -> None:
        """Start a new pool. The address may lead to a new server now, while old connections do not."""
        if client is self._client:
            self._client, self._checked = self._new_client(), False

    async def _check(self, client: Redis) -> None:
        await client.eval(_TRIAL, 0)
        if found := await client.get(_FORMAT_KEY):
            check_format(int(found), self.location)
        else:
            with suppress(ResponseError):  # A replica, or a full server, can still be read.
                await client.set(_FORMAT_KEY, FORMAT, nx=True)
        self._checked = True

    async def _read(self, commands: Sequence[Sequence[str]]) -> list[Any]:
        async def read_all(client: Redis, attempt: Attempt) -> list[Any]:
            async with client.pipeline(transaction=False) as pipeline:
                for command in (["HELLO"], *commands):
                    pipeline.execute_command(*command)
                hello, *values = await pipeline.execute()
            # After a failover the former primary still answers reads, but its data may be out of date.
            if _role_in(hello) == b"master":
                self._met_primary = True
            elif self._met_primary:
                raise ReadOnlyError("The server has become a replica.")
            return values

        return await self._run("read", read_all)

    async def read(self, places: Sequence[Place]) -> list[bytes | None]:
        keys, names = [_PREFIX + folder for folder, _ in places], [name for _, name in places]
        (values,) = await self._read([("EVAL", _READ, str(len(keys)), *keys, *names)])
        return list(values)

    async def read_folder(self, folder: str) -> dict[str, bytes]:
        (found,) = await self._read([("HGETALL", _PREFIX + folder)])
        return {name.decode(): value for name, value in found.items()}

    async def write(
        self, changes: Sequence[Change], expect: Mapping[Place, bytes | None] | None = None
    ) -> bool:
        expect = expect or {}
        folders = [*(folder for folder, _ in expect), *(change.folder for change in changes)]
        arguments: list[bytes | str | int] = [len(expect)]
        for (_, name), value in expect.items():
            arguments += [name, int(value is not None), value or b""]
        for change in changes:
            arguments += [int(change.clear), len(change.remove), *change.remove, len(change.put)]
            for entry in change.put.items():
                arguments += entry
            arguments += [math.ceil(change.ttl * 1000), math.ceil(change.ttl * SLACK * 1000)]
        script = (_IF_THERE_IS_ROOM if needs_room(changes) else _EVEN_IF_FULL) + _WRITE

        async def send(client: Redis, attempt: Attempt) -> bool:
            # Connect first, so that a server which cannot be reached leaves no doubt about the write.
            pool = client.connection_pool
            await pool.release(await pool.get_connection())  # type: ignore[no-untyped-call]
            attempt.sent = True
            made = await client.register_script(script)([_PREFIX + name for name in folders], arguments)
            self._met_primary = True
            return bool(made)

        return await self._run("write", send)

    async def scan(self, prefix: str = "") -> AsyncIterator[dict[str, float]]:
        pattern, cursor = _PREFIX + re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*", 0
        while True:
            ((cursor, keys),) = await self._read(
                [("SCAN", str(cursor), "MATCH", pattern, "TYPE", "hash", "COUNT", str(PAGE))]
            )
            lives = await self._read([("PTTL", key) for key in keys])
            yield {
                key.decode().removeprefix(_PREFIX): life / 1000
                for key, life in zip(keys, lives, strict=True)
                if life > 0
            }
            if not cursor:
                return

    async def usage(self) -> Usage:
        async def ask(client: Redis, attempt: Attempt) -> Usage:
            try:
                memory = await client.info("memory")
            except NoPermissionError:  # INFO is one of the `@dangerous` commands.
                return Usage(0, None)
            return Usage(memory["used_memory"], memory.get("maxmemory") or None)

        return await self._run("read", ask)

    async def close(self) -> None:
        await self._client.aclose()


def _role_in(hello: list[Any] | dict[bytes, Any]) -> bytes:
    """The server's role, from its answer to `HELLO`. Unlike `ROLE` and `INFO`, every user may send that.

    The answer is a list under RESP2, and a map under RESP3.
    """
    fields = hello if isinstance(hello, dict) else dict(zip(hello[::2], hello[1::2], strict=True))
    return cast(bytes, fields[b"role"])


def _fault_of(error: Exception) -> Fault | None:
    match error:
        case OutOfMemoryError():
            return Fault.FULL
        case ReadOnlyError():
            return Fault.STALE
        case ResponseError() if "MISCONF" in str(error):  # It cannot write to its disk.
            return Fault.FULL
        case ResponseError() if isinstance(error, NoPermissionError) or "ACL failure" in str(error):
            return Fault.FORBIDDEN
        case ResponseError() | AuthenticationError() | StartError():
            return Fault.REFUSED
        case RedisError() | OSError():
            return Fault.BROKEN
    return None


def _is_lasting(error: Exception) -> bool:
    """Whether the error comes from a server that is up but will never serve us."""
    if isinstance(error.__context__, ssl.SSLError | FileNotFoundError):  # The missing file is a certificate.
        return not isinstance(error.__context__, ssl.SSLEOFError | ssl.SSLZeroReturnError)
    refused = isinstance(error, ResponseError | AuthenticationError | InvalidResponse)
    return refused and not _TEMPORARY.search(str(error))


async def _has_tls_mismatch(url: str, timeout: float) -> bool:  # noqa: ASYNC109
    """Whether the port uses TLS although the URL says that it does not, or the reverse.

    This connects the opposite way to the URL, and sends no password.
    """
    parts = urlsplit(url)
    host, port, tls = parts.hostname or "localhost", parts.port or 6379, parts.scheme == "redis"
    try:
        async with (
            asyncio.timeout(timeout),
            Redis(
                host=host,
                port=port,
                ssl=tls,
                ssl_cert_reqs="none",
                ssl_check_hostname=False,
                retry=Retry(NoBackoff(), 0),
            ) as other,
        ):
            await other.execute_command("PING")  # type: ignore[no-untyped-call]
    except (RedisError, OSError) as error:
        return isinstance(error, AuthenticationError | ResponseError)
    return True
