"""The client's end of one turn: keeping it open, and noticing that it has left or stopped reading."""

import asyncio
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
        self._stall_time = gateway.settings.stall_time
        self._blocked_since: float | None = None
        self._last_sent = 0.0
        self._answered = False
        self._keep_alive: asyncio.Task[None] | None = None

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
        self._blocked_since = self._last_sent = time.monotonic()
        await self._send(message)
        self._blocked_since = None
        return None

    def _begin(self, headers: MutableHeaders) -> None:
        if headers.get("content-type", "").startswith("text/event-stream"):
            headers["X-Accel-Buffering"] = "no"
            if self._gateway.keep_alive:
                self._keep_alive = asyncio.create_task(self._keep_talking(self._gateway.keep_alive))
        if (dropped := self._turn.dropped_turns) is not None:
            headers["Turnstile-Dropped-Turns"] = str(dropped)

    async def _keep_talking(self, interval: float) -> None:
        """Send a comment whenever the stream has been quiet for `interval`, or a proxy may give up on it."""
        while not self._answered:
            if self._blocked_since is not None:
                await asyncio.sleep(interval)
            elif (remaining := self._last_sent + interval - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
            else:
                self._last_sent = time.monotonic()
                await self._send(
                    {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}
                )

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """A reader that stalls has its reply cut. It has as long again to come back, and is then dropped."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            blocked = 0 if self._blocked_since is None else time.monotonic() - self._blocked_since
            if blocked >= 2 * self._stall_time:
                self._lose_client(Cause.STALLED)
                patience.reschedule(0)
                return
            if blocked >= self._stall_time and not self._turn.worker:
                self._gateway.inflight.abort(self._turn, Cause.STALLED)
            timer = loop.call_later(self._stall_time - blocked % self._stall_time, check)

        timer = loop.call_later(self._stall_time, check)
        try:
            async with asyncio.timeout(None) as patience:
                yield
        except TimeoutError:
            if not patience.expired():
                raise
        finally:
            timer.cancel()
            if self._keep_alive:
                self._keep_alive.cancel()

    def _lose_client(self, cause: Cause) -> None:
        if not self._turn.worker:
            self._turn.client_gone = True
            self._gateway.inflight.abort(self._turn, cause)
