"""Cancelling a turn, whichever process is serving it.

A process that does not have the turn posts the cancel in one shared folder and waits briefly for an
answer. Every process with live turns polls that folder. So a request that nobody cancels writes
nothing, and goes on when the store is down.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from turnstile.errors import NotFound, Unavailable
from turnstile.inflight.registry import Inflight
from turnstile.inflight.turn import Api, Turn
from turnstile.sessions.codec import decode, encode, folder_of, new_id
from turnstile.sessions.stores import Change, Store
from turnstile.stops.endings import Cause

_BOARD = "cancels"
_POLL = 0.1
_ANSWER_TIME = 0.5
"""After this long with no answer, no process has the turn."""
_FINISH_TIME = 2.0
"""How long to wait for a cancelled response's last state, which a slow reader can hold up."""
_STALE = 5.0
"""The age at which a post must have been left by a process that died, and may not hit a retry."""

Response = Mapping[str, Any]


class Cancels:
    def __init__(self, inflight: Inflight, store: Store | None) -> None:
        self._inflight = inflight
        self._store = store

    async def cancel(self, owner: str, name: str) -> Response | None:
        """Raises `NotFound` unless the owner has such a live turn. Returns its response, if it has one."""
        if turns := self._inflight.named(owner, name):
            self._abort(turns)
            return await _last_state(turns)
        if self._store is None:
            raise NotFound("live request")
        post = new_id("cancel")
        content = encode([folder_of("turn", owner, name), time.time()])
        await self._store.write([Change(_BOARD, put={post: content}, ttl=_STALE)])
        try:
            if await _wait_for(self._store, post, "taken", _ANSWER_TIME) is None:
                raise NotFound("live request")
            response: Response | None = decode(
                await _wait_for(self._store, post, "response", _STALE) or b"null"
            )
            return response
        finally:
            await self._store.write([Change(_BOARD, remove=[post]), Change(post, clear=True)])

    async def listen(self) -> NoReturn:
        """Carry out the cancels that other processes post."""
        assert self._store is not None
        seen: set[str] = set()
        async with asyncio.TaskGroup() as answers:
            while True:
                await asyncio.sleep(_POLL)
                if not self._inflight:
                    continue
                try:
                    posts = await self._store.read_folder(_BOARD)
                except Unavailable:
                    await asyncio.sleep(1)
                    continue
                live = self._by_target() if posts.keys() - seen else {}
                for post in posts.keys() - seen:
                    target, posted = decode(posts[post])
                    if target in live and time.time() - posted < _STALE:
                        self._abort(live[target])
                        answers.create_task(_answer(self._store, post, live[target]))
                seen = set(posts)

    def _by_target(self) -> dict[str, list[Turn]]:
        targets: dict[str, list[Turn]] = {}
        for turn in self._inflight:
            for name in (turn.id, turn.request_id):
                if name and turn.owner is not None and turn.cancellable:
                    targets.setdefault(folder_of("turn", turn.owner, name), []).append(turn)
        return targets

    def _abort(self, turns: list[Turn]) -> None:
        for turn in turns:
            self._inflight.abort(turn, Cause.CANCELLED)


async def _last_state(turns: list[Turn]) -> Response | None:
    """Waits for a stored turn too, so that whoever cancels it can go on from it at once."""
    turn = turns[-1]
    if turn.api is Api.RESPONSES or turn.session:
        with suppress(TimeoutError):
            await asyncio.wait_for(turn.done.wait(), _FINISH_TIME)
    return turn.response


async def _answer(store: Store, post: str, turns: list[Turn]) -> None:
    with suppress(Unavailable):
        await store.write([Change(post, put={"taken": b"1"}, ttl=_STALE)])
        await store.write([Change(post, put={"response": encode(await _last_state(turns))}, ttl=_STALE)])


async def _wait_for(store: Store, folder: str, name: str, seconds: float) -> bytes | None:
    deadline = time.monotonic() + seconds
    while True:
        (value,) = await store.read([(folder, name)])
        if value is not None or time.monotonic() > deadline:
            return value
        await asyncio.sleep(_POLL / 8)
