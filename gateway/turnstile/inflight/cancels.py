"""Cancelling a turn, whichever process is serving it.

Processes pass cancels to each other through one folder in the store, the *board*, which every process with
live turns polls. A request does not register itself anywhere. So one that nobody cancels costs no write, and
keeps running while the store is down. There are two kinds of post on the board:

- A process that does not have the turn posts a *question*, and waits briefly for another process to answer.
- A request and its retries share an id, and may be running on several processes. So once one such turn has
  been found, here or elsewhere, a *notice* tells all other processes to cancel theirs. Nobody waits for an
  answer to it. A caller is free to use the id again, so a notice spares turns that began after the cancel.

A cancel by conversation posts a question that names the token of the conversation's lock. Only one turn can
hold that token, so no notice is needed, and the cancel cannot hit the conversation's next turn.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any, NoReturn

from turnstile.errors import NotFound, Refusal, Unavailable
from turnstile.inflight.registry import Inflight
from turnstile.inflight.turn import Turn
from turnstile.sessions.codec import decode, encode, folder_of, new_id
from turnstile.sessions.leases import Lease
from turnstile.sessions.listing import conversation_folder
from turnstile.sessions.session import Sessions
from turnstile.sessions.stores import Change, Store
from turnstile.sessions.stores.guard import ahead_of_the_queue
from turnstile.stops.endings import Cause
from turnstile.tasks import Tasks

_BOARD, _QUESTION, _NOTICE = "cancels", "cancel", "notice"
_POLL = 0.1
_ANSWER_TIME = 0.5
"""If a question gets no answer for this long, we conclude that no process has the turn."""
_HOLDER_TIME = 3.0
"""How long to wait for an answer from the process that holds a lock. It may have died."""
_NOTICE_TIME = 2.0
"""How long a notice stays on the board."""
_FINISH_TIME = 2.0
"""How long to wait for a cancelled response's last state, which a slow reader can hold up."""
_STALE = 5.0
"""A post this old was left by a process that died. It is ignored, or it could cancel a later retry."""

Response = Mapping[str, Any]


class NothingToCancel(Refusal):
    def __init__(self) -> None:
        super().__init__("No turn is running on this conversation.", status=HTTPStatus.NOT_FOUND)

    @property
    def code(self) -> str:
        return "no_running_turn"


class Cancels:
    def __init__(self, inflight: Inflight, store: Store | None, tasks: Tasks | None = None) -> None:
        self._inflight = inflight
        self._store = store
        self._tasks = tasks or Tasks()

    async def cancel(self, owner: str, name: str) -> Response | None:
        """Cancel the owner's turns whose reply id or `X-Request-Id` is `name`, or raise `NotFound`.

        Returns the last state of the response, if the turn is on the Responses API.
        """
        content = encode([folder_of("turn", owner, name), time.time()])
        if turns := self._inflight.named(owner, name):
            _abort(turns)
            if self._store:
                self._tasks.spawn(_give_notice(self._store, content))
            return await _last_state(turns)
        if self._store is None:
            raise NotFound("live request")
        async with _asking(self._store, content) as post:
            if await _wait_for(self._store, post, "taken", _ANSWER_TIME) is None:
                raise NotFound("live request")
            self._tasks.spawn(_give_notice(self._store, content))
            response: Response | None = decode(
                await _wait_for(self._store, post, "response", _STALE) or b"null"
            )
            return response

    async def cancel_conversation(self, sessions: Sessions, owner: str, conversation_id: str) -> str | None:
        """Cancel the conversation's running turn, wait until it is stored, and return its reply's id."""
        lock = Lease(sessions.store, conversation_folder(owner, conversation_id), sessions.settings.lock_time)
        if turns := [
            turn for turn in self._inflight if (held := _lock_of(turn)) and held.place == lock.place
        ]:
            _abort(turns)
            await _last_state(turns)
            return turns[-1].id
        await sessions.conversations.head(owner, conversation_id)
        deadline, (holder, _) = _now() + _HOLDER_TIME, await lock.holder()
        if holder is None:
            raise NothingToCancel
        async with _asking(sessions.store, encode([holder.hex(), time.time()])) as post:
            is_held = True
            while await _wait_for(sessions.store, post, "taken", _POLL if is_held else _ANSWER_TIME) is None:
                if not is_held:  # The turn has ended by itself, or the lock was held by an edit of items.
                    raise NothingToCancel
                if _now() > deadline:
                    raise Unavailable("The server that has locked this conversation does not answer.")
                is_held = (await lock.holder())[0] == holder
            reply_id: str | None = decode(await _wait_for(sessions.store, post, "id", _STALE) or b"null")
            return reply_id

    async def listen(self) -> NoReturn:
        """Carry out the cancels that other processes post."""
        assert self._store is not None
        seen: set[str] = set()
        while True:
            await asyncio.sleep(_POLL)
            if not self._inflight:
                continue
            try:
                with ahead_of_the_queue():
                    posts = await self._store.read_folder(_BOARD)
            except Unavailable:
                await asyncio.sleep(1)
                continue
            live = self._by_target() if posts.keys() - seen else {}
            for post in posts.keys() - seen:
                # Each post gets a task of its own, so that a malformed post cannot hold up the others.
                self._tasks.spawn(_carry_out(self._store, post, posts[post], live))
            seen = set(posts)

    def _by_target(self) -> dict[str, list[Turn]]:
        """This process's turns, under every name by which a post can refer to them."""
        targets: dict[str, list[Turn]] = {}
        for turn in self._inflight:
            for name in (turn.id, turn.request_id):
                if name and turn.owner is not None and turn.cancellable:
                    targets.setdefault(folder_of("turn", turn.owner, name), []).append(turn)
            if lock := _lock_of(turn):
                targets[lock.token.hex()] = [turn]
        return targets


def _lock_of(turn: Turn) -> Lease | None:
    """The turn's lock on its conversation. The commit releases it, though the client may still be reading."""
    lock = turn.session.lock if turn.session else None
    return lock if lock and lock.is_held else None


def _abort(turns: list[Turn]) -> None:
    for turn in turns:
        turn.abort(Cause.CANCELLED)


async def _last_state(turns: list[Turn]) -> Response | None:
    """The newest turn's response. Waits for a stored turn to end, so the caller can continue it at once."""
    turn = turns[-1]
    if turn.api.row.is_stored or turn.session:
        with suppress(TimeoutError):
            await asyncio.wait_for(turn.done.wait(), _FINISH_TIME)
    return turn.response


@asynccontextmanager
async def _asking(store: Store, content: bytes) -> AsyncIterator[str]:
    """Posts a question, and yields the folder in which its answer will appear."""
    post = new_id(_QUESTION)
    await store.write([Change(_BOARD, put={post: content}, ttl=_STALE, essential=True)])
    try:
        yield post
    finally:
        await store.write([Change(_BOARD, remove=[post]), Change(post, clear=True)])


async def _give_notice(store: Store, content: bytes) -> None:
    post = new_id(_NOTICE)
    with suppress(Unavailable):
        await store.write([Change(_BOARD, put={post: content}, ttl=_STALE, essential=True)])
        await asyncio.sleep(_NOTICE_TIME)
        await store.write([Change(_BOARD, remove=[post])])


async def _carry_out(store: Store, post: str, content: bytes, live: Mapping[str, list[Turn]]) -> None:
    target, posted = decode(content)
    if target not in live or time.time() - posted >= _STALE:
        return
    if post.startswith(_NOTICE):
        _abort([turn for turn in live[target] if turn.created_at <= posted])
        return
    _abort(live[target])
    with suppress(Unavailable):
        await store.write([Change(post, put={"taken": b"1"}, ttl=_STALE, essential=True)])
        answer = {"response": encode(await _last_state(live[target])), "id": encode(live[target][-1].id)}
        await store.write([Change(post, put=answer, ttl=_STALE, essential=True)])


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _wait_for(store: Store, folder: str, name: str, seconds: float) -> bytes | None:
    deadline = _now() + seconds
    while True:
        (value,) = await store.read([(folder, name)])
        if value is not None or _now() > deadline:
            return value
        await asyncio.sleep(_POLL / 8)
