"""The shared store: Valkey or Redis. A folder is a hash, and a write is one script."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import cast
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from turnstile.errors import StartError, Unavailable
from turnstile.sessions.stores.base import FORMAT, SLACK, TIMEOUT, Change, Health, Place, check_format

_PREFIX = "turnstile:"

# KEYS: the folder of each expectation, then of each change. ARGV: as `write` lays it out.
# The shebang makes a server that is out of memory refuse the whole script, and not stop halfway.
_WRITE = """#!lua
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


class ValkeyStore:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            pool = BlockingConnectionPool.from_url(
                re.sub("^valkey", "redis", url),
                max_connections=32,
                retry=Retry(NoBackoff(), 0),  # A write that may have happened must not be sent again.
            )
        except ValueError:
            raise StartError(
                "The setting store is wrong: its host, port or options cannot be read."
            ) from None
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._client = Redis.from_pool(pool)
        self._write = self._client.register_script(_WRITE)
        self._health = Health(self.location)
        self._format_checked = False

    async def open(self) -> None:
        with suppress(Unavailable):
            async with self._patience():
                await self._check_format()

    async def _check_format(self) -> None:
        found = await self._client.set(f"{_PREFIX}format", FORMAT, nx=True, get=True)
        check_format(int(found or FORMAT), self.location)
        self._format_checked = True

    @asynccontextmanager
    async def _patience(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(TIMEOUT):
                yield
        except (RedisError, OSError) as error:
            self._format_checked = False  # What comes back may be another server.
            raise self._health.failed(error) from error
        self._health.worked()

    @asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        async with self._patience():
            if not self._format_checked:
                try:
                    await self._check_format()
                except StartError as error:
                    raise self._health.failed(error) from None
            yield

    async def read(self, places: Sequence[Place]) -> list[bytes | None]:
        async with self._call(), self._client.pipeline() as pipeline:
            for folder, name in places:
                pipeline.hget(_PREFIX + folder, name)
            return list(await pipeline.execute())

    async def read_folder(self, folder: str) -> dict[str, bytes]:
        async with self._call():
            found = await self._client.hgetall(_PREFIX + folder)
        return {name.decode(): value for name, value in cast(dict[bytes, bytes], found).items()}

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
        async with self._call():
            return bool(await self._write([_PREFIX + folder for folder in folders], arguments))

    async def close(self) -> None:
        await self._client.aclose()
