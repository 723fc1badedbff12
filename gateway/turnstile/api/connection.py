"""The client's end of one turn: keeping it open, and noticing that it has left or stopped reading."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause


class Connection:
    """Wraps the ASGI `receive` and `send` of a turn. `scope` is unused, but the argument was released.

    Under `on_disconnect: keep`, vLLM is not told that the client has left. The reply is cut, and vLLM
    finishes and commits it like any other, while whatever vLLM sends is thrown away.
    """

    def __init__(self, gateway: Gateway, turn: Turn, scope: Scope, receive: Receive, send: Send) -> None:
        self._gateway = gateway
        self._turn = turn
        self._receive = receive
        self._send = send
        self._last_sent = 0.0
        self._streaming = self._sending = self._gone = False
        self._answered = asyncio.Event()
        self._keeps = turn.options.storage.keep
        self._send_timeout: asyncio.Timeout | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        # ASGI also reports a disconnect once the whole answer has been sent. That is not a hang-up.
        if message["type"] == "http.disconnect" and not self._answered.is_set():
            self._hang_up(Cause.DISCONNECT)
            if self._keeps:
                await self._answered.wait()
        return message

    def _hang_up(self, cause: Cause) -> None:
        self._turn.hang_up(cause)
        if self._keeps and not self._gone:
            self._gone = True
            if self._turn.is_being_stored and self._turn.session:
                self._gateway.spawn(self._turn.session.tell_of_hang_up())

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if message["status"] >= HTTPStatus.BAD_REQUEST:
                await self._turn.fail()
            self._begin(MutableHeaders(scope=message))
        elif not message.get("more_body"):
            self._answered.set()
        self._sending, self._last_sent = True, time.monotonic()
        await (self._send_unless_gone(message) if self._keeps else self._send(message))
        self._sending = False

    async def _send_unless_gone(self, message: Message) -> None:
        if not self._gone:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._send_timeout:
                    await self._send(message)

    def _begin(self, headers: MutableHeaders) -> None:
        if headers.get("content-type", "").startswith("text/event-stream"):
            headers["X-Accel-Buffering"] = "no"
            self._streaming = True
        if (dropped := self._turn.dropped_turns) is not None:
            headers["Turnstile-Dropped-Turns"] = str(dropped)
            headers["Turnstile-Dropped-Steps"] = str(self._turn.dropped_steps)
        if fallback := self._turn.history_fallback:
            headers["Turnstile-History-Fallback"] = fallback.value

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """While the block runs, send keep-alive comments and deal with a client that has stopped reading.

        If a send blocks for `stall_time`, the reply is cut. The client then gets another `stall_time` to read
        the text so far, before it is treated as gone. One periodic timer checks all this, so that sending a
        token needs no timer of its own.
        """
        loop, gateway = asyncio.get_running_loop(), self._gateway
        period = min(gateway.settings.stall_time, gateway.keep_alive or math.inf) / 4
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            timer = loop.call_later(period, check)
            quiet = time.monotonic() - self._last_sent
            if not self._sending:
                if self._streaming and 0 < gateway.keep_alive <= quiet + period:
                    gateway.spawn(self._keep_alive())
            elif quiet >= 2 * gateway.settings.stall_time:
                self._hang_up(Cause.STALLED)
                timer.cancel()
                (self._send_timeout or timeout).reschedule(0)
            elif quiet >= gateway.settings.stall_time:
                self._turn.abort(Cause.STALLED)

        timer = loop.call_later(period, check)
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            timer.cancel()

    async def _keep_alive(self) -> None:
        """Send an SSE comment, because a proxy closes a stream that stays quiet for too long."""
        if not (self._answered.is_set() or self._sending or self._gone):
            self._last_sent = time.monotonic()
            await self._send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
