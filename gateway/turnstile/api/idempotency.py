"""The `Idempotency-Key` header: if a request that stores is sent again, it gets the first one's result."""

import asyncio
import hashlib
import json
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive

from turnstile.api.replay import as_sent, replayed
from turnstile.api.resume import resumed
from turnstile.errors import Refusal
from turnstile.sessions.repeats import HEADER, Claim, Result
from turnstile.sessions.session import Sessions
from turnstile.sessions.writes import EDIT_TIME

_LONGEST_KEY = 255
_REPLAYED = {"Idempotent-Replayed": "true", "X-Accel-Buffering": "no"}
_REPORTED = {
    "dropped_turns": "Turnstile-Dropped-Turns",
    "dropped_steps": "Turnstile-Dropped-Steps",
    "history_fallback": "Turnstile-History-Fallback",
}
"""The fields of a reply that are also sent as headers."""

adds_items = re.compile("/v1/conversations(/[^/]+/(items|fork))?").fullmatch
"""Matches the paths of the routes that store something without generating a reply."""


class IdempotentRequest:
    """A request with the header. This hashes the body, so create it before anything changes the body."""

    def __init__(self, headers: Headers, path: str, body: Mapping[str, Any] | None) -> None:
        self._key = headers[HEADER]
        self._request = hashlib.sha256(json.dumps([path, body or {}], sort_keys=True).encode()).digest()
        self._streamed = bool(body and body.get("stream"))

    @asynccontextmanager
    async def claimed(
        self, sessions: Sessions, owner: str, receive: Receive, *, keep: bool = False
    ) -> AsyncIterator[Claim | Response]:
        """Yields a `Claim`, which is the right to carry out the request, or for a repeat the answer to send.

        Raises `ClientDisconnect` if the client leaves first. But `keep` says that the turn is to be stored
        even after a hang-up, so then the claim is still awaited for a short time.
        """
        if len(self._key) > _LONGEST_KEY:
            raise Refusal(f"An {HEADER} can have at most {_LONGEST_KEY} characters.")
        # A repeat waits for the first request to end, but stops waiting if its own client leaves.
        waiting, leaving = (
            asyncio.create_task(self._outcome(sessions, owner)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([waiting, leaving], return_when=asyncio.FIRST_COMPLETED)
            if keep:
                await asyncio.wait([waiting], timeout=EDIT_TIME)
        finally:
            leaving.cancel()
            has_left = waiting.cancel()
        if has_left:
            raise ClientDisconnect
        outcome = waiting.result()
        try:
            yield outcome
        finally:
            if isinstance(outcome, Claim):
                await outcome.lease.give_up()

    async def _outcome(self, sessions: Sessions, owner: str) -> Claim | Response:
        first = await sessions.repeats.claim(owner, self._key, self._request)
        return first if isinstance(first, Claim) else await self._replay(first, sessions, owner)

    async def _replay(self, result: Result, sessions: Sessions, owner: str) -> Response:
        if chunks := result.get("chunks"):
            return _stream(chunks[0], [f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")])
        body = result.get("body") or await sessions.responses.poll(owner, *result["response"])
        if not (self._streamed and body["object"] == "response"):
            return JSONResponse(body, headers=_headers(body))
        if body.get("background"):
            return _stream(body, resumed(sessions, owner, *result["response"]))
        return _stream(body, [as_sent(replayed(body))])


def _stream(reply: Mapping[str, Any], events: Iterable[str] | AsyncIterator[str]) -> Response:
    return StreamingResponse(events, headers=_headers(reply), media_type="text/event-stream")


def _headers(reply: Mapping[str, Any]) -> dict[str, str]:
    return _REPLAYED | {header: str(reply[name]) for name, header in _REPORTED.items() if name in reply}
