"""A client that costs little, because it shares the machine with what it measures."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from tests.support.apis import PATHS
from tests.support.server import KEY


@asynccontextmanager
async def stream(server, body, path=PATHS["chat"]):
    """Yields the reader, and the time at which the request was sent. Leaving the block disconnects."""
    content = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {KEY}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port, limit=2**22)
    try:
        sent = time.perf_counter()
        writer.write(head.encode() + content)
        status = await reader.readline()
        assert b" 200 " in status, status + await reader.read()
        yield reader, sent
    finally:
        writer.close()


async def seconds_until(server, body, mark, path=PATHS["chat"]):
    """The seconds from sending the request until `mark` arrives. The rest of the reply is read too."""
    async with stream(server, body, path) as (reader, sent):
        await reader.readuntil(mark)
        seconds = time.perf_counter() - sent
        await reader.read()
    return seconds


async def whole(server, body, path):
    async with stream(server, body, path) as (reader, _):
        return await reader.read()
