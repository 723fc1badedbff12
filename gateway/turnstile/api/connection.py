"""The client's end of one turn: keeping it open, and noticing that it has left or stopped reading."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from turnstile.api.errors import error_response
from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause


class Connection:
    """Stands between the server and the app, as the app's `receive` and `send`."""

    def __init__(self, gateway: Gateway, turn: Turn, scope: Scope, receive: Receive, send: Send) -> None:
        self._gateway = gateway
        self._turn = turn
        self._scope = scope
        self._receive = receive
        self._send = send
        self._last_sent = 0.0
        self._streaming = self._sending = self._answered = False

    async def receive(self) -> Message:
        message = await self._receive()
        # The server says "disconnect" after a whole answer too.
        if message["type"] == "http.disconnect" and not self._answered:
            self._lose_client(Cause.DISCONNECT)
        return message

    async def send(self, message: Message) -> None:
        if self._answered:
            return None
        if message["type"] == "http.response.start":
            if self._turn.refusal:
                # Raised inside vLLM, whose handlers know neither its status nor its code.
                self._answered = True
                response = error_response(self._turn.refusal, get_route_path(self._scope))
                return await response(self._scope, self._receive, self._send)
            self._begin(MutableHeaders(scope=message))
        elif not message.get("more_body"):
            self._answered = True
        self._sending, self._last_sent = True, time.monotonic()
        await self._send(message)
        self._sending = False
        return None

    def _begin(self, headers: MutableHeaders) -> None:
        if headers.get("content-type", "").startswith("text/event-stream"):
            headers["X-Accel-Buffering"] = "no"
            self._streaming = True
        if (dropped := self._turn.dropped_turns) is not None:
            headers["Turnstile-Dropped-Turns"] = str(dropped)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """One slow timer does the watching, so that sending a token costs no timer of its own."""
        loop, gateway = asyncio.get_running_loop(), self._gateway
        period = min(gateway.settings.stall_time, gateway.keep_alive or math.inf) / 4
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            timer = loop.call_later(period, check)
            quiet = time.monotonic() - self._last_sent
            if not self._sending:
                if self._streaming and not self._answered and 0 < gateway.keep_alive <= quiet + period:
                    gateway.spawn(self._keep_alive())
            elif quiet >= 2 * gateway.settings.stall_time:  # It has had as long again to collect its text.
                self._lose_client(Cause.STALLED)
                timer.cancel()
                patience.reschedule(0)
            elif quiet >= gateway.settings.stall_time and not self._turn.worker:
                gateway.inflight.abort(self._turn, Cause.STALLED)

        timer = loop.call_later(period, check)
        try:
            async with asyncio.timeout(None) as patience:
                yield
        except TimeoutError:
            if not patience.expired():
                raise
        finally:
            timer.cancel()

    async def _keep_alive(self) -> None:
        """Without a comment now and then, a proxy gives up on a quiet stream."""
        if not (self._answered or self._sending):
            self._last_sent = time.monotonic()
            await self._send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})

    def _lose_client(self, cause: Cause) -> None:
        if not self._turn.worker:
            self._turn.client_gone = True
            self._gateway.inflight.abort(self._turn, cause)
