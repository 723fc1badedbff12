"""Resuming a background response's stream, from the log of its events in the store.

The client gets the events that were first sent, with the same sequence numbers. The log can be incomplete, if
the process that wrote it died or could not reach the store. The rest of the stream is then rebuilt from the
stored response.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from turnstile.api.errors import error_event
from turnstile.api.open_responses import conforming_response
from turnstile.api.replay import LAST_EVENTS, as_sent, replayed
from turnstile.errors import Refusal, Unavailable
from turnstile.sessions.events import PERIOD, Event
from turnstile.sessions.following import Cursor
from turnstile.sessions.responses import RUNNING
from turnstile.sessions.session import Sessions

_LAST_BATCH_TIME = 3.0
"""How long to wait for a log's last events after its response has ended."""
_QUIET_TIME = 5.0
"""How often a quiet stream gets an SSE comment, without which a proxy would close it."""

_T = TypeVar("_T")


async def resumed(
    sessions: Sessions, owner: str, response_id: str, version: str | None = None, *, after: int = -1
) -> AsyncIterator[str]:
    """The events whose sequence numbers are above `after`."""
    now = asyncio.get_running_loop().time
    last_sent = now()
    try:
        cursor = await sessions.responses.cursor(owner, response_id, version)
        async with aclosing(_Follower(sessions, owner, response_id, cursor).events(after)) as pages:
            async for page in pages:
                if events := [event for event in page if event["sequence_number"] > after]:
                    after = events[-1]["sequence_number"]
                if events or now() - last_sent >= _QUIET_TIME:
                    yield as_sent(events) or ": keep-alive\n\n"
                    last_sent = now()
    except Refusal as refusal:
        yield as_sent([{**error_event(refusal), "sequence_number": after + 1}])


class _Follower:
    def __init__(self, sessions: Sessions, owner: str, response_id: str, cursor: Cursor) -> None:
        self._sessions = sessions
        self._cursor = cursor
        self._get = partial(sessions.responses.get, owner, response_id, cursor.version)
        self._poll = partial(sessions.responses.poll, owner, response_id, cursor.version)

    async def events(self, after: int) -> AsyncGenerator[list[Event], None]:
        """Polls the log, and yields the new events of each poll. Often there are none."""
        cursor, now = self._cursor, asyncio.get_running_loop().time
        give_up_at = math.inf
        while True:
            events = await self._retrying(partial(cursor.read, self._sessions.store))
            for event in events:
                if event["type"] in LAST_EVENTS.values():
                    event["response"] = await self._response(self._get)
            yield events
            if events and events[-1]["type"] in (*LAST_EVENTS.values(), "error"):
                return
            if cursor.is_behind:
                continue
            if now() >= give_up_at:
                yield await self._rebuilt(after)
                return
            if not cursor.has_writer and give_up_at == math.inf and not await self._is_running():
                give_up_at = now() + _LAST_BATCH_TIME
            await asyncio.sleep(PERIOD)

    async def _retrying(self, read: Callable[[], Awaitable[_T]]) -> _T:
        """If the store is down, retry for `commit_time`, as the response's own commit does."""
        now = asyncio.get_running_loop().time
        deadline = now() + self._sessions.settings.commit_time
        while not self._sessions.is_closed:
            try:
                return await read()
            except Unavailable:
                if now() >= deadline:
                    raise
                await asyncio.sleep(PERIOD)
        raise Unavailable("This server is shutting down; resume the stream again.")

    async def _response(self, read: Callable[[], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        return conforming_response(await self._retrying(read))

    async def _is_running(self) -> bool:
        return (await self._response(self._get))["status"] in RUNNING

    async def _rebuilt(self, after: int) -> list[Event]:
        events = replayed(await self._response(self._poll), self._cursor.progress, self._cursor.next_number)
        if after < self._cursor.next_number:
            return events
        # The client has received events that were never logged, so we cannot tell which text it lacks. Send
        # only the last event, which holds the whole response.
        return [{**events[-1], "sequence_number": after + 1}]
