import asyncio

import pytest

from tests.unit.inflight.world import OWNER
from turnstile.api.connection import Connection
from turnstile.inflight.turn import Api, Options, Turn
from turnstile.settings import Settings

START = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
CHUNK = {"type": "http.response.body", "body": b"data", "more_body": True}


class Stream:
    """An app that sends one chunk and then waits, to a client that `reads` or does not."""

    def __init__(self, world, monkeypatch, *, reads):
        monkeypatch.setattr(
            "turnstile.api.connection.time", type("Clock", (), {"monotonic": world.loop.time})
        )
        world.gateway.settings, world.gateway.keep_alive = Settings(stall_time=60), 10
        self.turn, self.sent, self.reads = Turn(Api.CHAT, OWNER, Options()), [], reads
        self.connection = Connection(world.gateway, self.turn, {}, self.receive, self.send)
        self.app = world.start(self.run())

    async def receive(self):
        return {"type": "http.disconnect"}

    async def send(self, message):
        self.sent.append(message.get("body"))
        if message.get("body") and not self.reads:
            await asyncio.Event().wait()

    async def run(self):
        async with self.connection.watched():
            await self.connection.send(dict(START))
            await self.connection.send(CHUNK)
            await asyncio.Event().wait()


def test_a_reader_that_stalls_is_cut_and_later_dropped(world, monkeypatch):
    stream, seen = Stream(world, monkeypatch, reads=False), []
    for seconds in (55, 10, 50, 10):
        world.wait(seconds)
        seen.append((stream.turn.aborted, stream.turn.client_gone))
    assert seen == [(None, False), ("stalled", False), ("stalled", False), ("stalled", True)]
    assert (stream.app.result(), stream.sent) == (None, [None, b"data"])


def test_a_quiet_stream_gets_comments_and_is_not_cut(world, monkeypatch):
    stream = Stream(world, monkeypatch, reads=True)
    for _ in range(20):
        world.wait(10)
    assert (stream.sent[2:], stream.turn.aborted) == ([b": keep-alive\n\n"] * 20, None)
    world.do(stream.app.cancel)


@pytest.mark.parametrize(("answered", "cause"), [(False, "disconnect"), (True, None)])
def test_a_disconnect_is_a_hang_up_only_before_the_answer_is_whole(world, monkeypatch, answered, cause):
    stream = Stream(world, monkeypatch, reads=True)
    if answered:
        world.run(stream.connection.send({"type": "http.response.body", "body": b""}))
    world.run(stream.connection.receive())
    assert stream.turn.aborted == cause
    world.do(stream.app.cancel)
