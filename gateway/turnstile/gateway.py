"""One process's gateway, and the life of a turn in it.

intake    `api.intake` validates the request, and serves it inside `Gateway.serving`
prompt    vLLM renders the chat, through `Gateway.prompt`
output    the engine's tokens run through a `Reply`, and `Inflight` may cut it short
commit    before the last chunk is sent, `Gateway.commit` stores what the client saw
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from turnstile import metrics
from turnstile.errors import Unavailable
from turnstile.history.messages import Message, has_media, text_of
from turnstile.history.notes import Note, note_of
from turnstile.history.policy import Fallback, Policy, Tokens
from turnstile.history.profile import Profile
from turnstile.history.prompt import Memory, Prompt, build, repair
from turnstile.history.template import Template
from turnstile.history.transcript import reply_keys
from turnstile.history.truncation import Window
from turnstile.inflight.cancels import Cancels
from turnstile.inflight.registry import Inflight
from turnstile.inflight.turn import Api, Choice, Turn, current_turn
from turnstile.model import Model
from turnstile.sessions.codec import folder_of
from turnstile.sessions.items import Item, from_messages
from turnstile.sessions.session import Session, Sessions
from turnstile.sessions.stores import Store
from turnstile.settings import Settings
from turnstile.stops.endings import Cause

logger = logging.getLogger(__name__)


class Gateway:
    def __init__(self, settings: Settings, model: Model, store: Store | None, *, keyed: bool) -> None:
        """`keyed` says that the server checks API keys."""
        self.settings = settings
        self.model = model
        self.keyed = keyed
        self.sessions = Sessions(store, settings) if store else None
        self.inflight = Inflight()
        self.cancels = Cancels(self.inflight, store)
        self.engine_trouble: Callable[[], str | None] = lambda: None
        """Set by whoever knows the engine: "dead", "stuck", or None."""
        self.keep_alive = 0.0
        """Seconds of quiet after which a stream gets a comment; 0 for never."""
        self._tasks: set[asyncio.Task[None]] = set()
        if store:
            self.spawn(self.cancels.listen())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until it ends or the gateway closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self.sessions:
            await self.sessions.store.close()

    @asynccontextmanager
    async def serving(self, turn: Turn) -> AsyncIterator[None]:
        """Within this, the turn is live and current. Whatever it holds is given up afterwards."""
        token = current_turn.set(turn)
        self.inflight.open(turn)
        try:
            if turn.options.storage:
                assert self.sessions is not None
                assert turn.owner is not None
                turn.session = Session(self.sessions, turn.owner, turn.options.storage)
                await turn.session.open()
            yield
        finally:
            current_turn.reset(token)
            if turn.worker:
                self.spawn(self._retire(turn))
            else:
                await self._retire(turn)

    async def _retire(self, turn: Turn) -> None:
        try:
            if turn.worker:
                await asyncio.wait([turn.worker])
            if turn.unfinished:
                self.inflight.abort(turn, Cause.ERROR)
            if turn.session:
                await turn.session.close()
        finally:
            self.inflight.close(turn)

    def giving_way(self, policy: Policy, obstacle: Fallback, api: Api) -> Policy:
        """As much of the policy as `obstacle` allows. Counts a default that had to give way."""
        possible = policy.facing(obstacle)
        if possible != policy and api is not Api.TOKENS:
            metrics.history_fallbacks.labels(obstacle).inc()
        return possible

    async def prompt(
        self,
        turn: Turn,
        messages: Sequence[Message],
        profile: Profile,
        template: Template,
        window: Window | None,
    ) -> Prompt:
        """Apply the turn's history policy to its transcript."""
        policy = turn.options.policy
        if policy != Policy() and has_media(messages):
            policy = self.giving_way(policy, Fallback.MEDIA, turn.api)
        turn.profile = profile
        turn.transcript, repaired = repair(messages, profile)
        if policy.needs_notes:
            assert self.sessions is not None
            notebook = turn.session.notebook if turn.session else self.sessions.notebook()
            scope = folder_of("scope", turn.owner or "", turn.options.model)
            turn.memory = Memory(notebook, scope, template.fingerprint)
        turn.prompt = await build(turn.transcript, policy, profile, template, turn.memory, window)
        if turn.api is not Api.TOKENS:
            metrics.markers_repaired.inc(repaired)
            if turn.prompt.fallback:
                metrics.history_fallbacks.labels(turn.prompt.fallback).inc()
        return turn.prompt

    async def commit(
        self,
        turn: Turn,
        choice: Choice,
        reply: Sequence[Message],
        items: Sequence[Item] | None = None,
        response: Mapping[str, Any] | None = None,
    ) -> None:
        """Keep a finished `reply` as the client saw it. Raises `Unavailable` if a stored turn is lost."""
        if turn.client_gone or choice.ending is None or choice.ending.cause is Cause.ERROR:
            return
        noted = self._noted(turn, choice, reply)
        if turn.session:
            outputs = list(items or from_messages(reply))
            if choice.ending.cause not in (Cause.END_OF_TURN, Cause.STOP):
                outputs[-1] = {**outputs[-1], "status": "incomplete"}
            await turn.session.commit(outputs, noted, response)
        elif noted and turn.memory:
            with suppress(Unavailable):  # The reply is sound; the next turn will fall back, and be counted.
                await turn.memory.notes.write(*noted)

    def _noted(
        self, turn: Turn, choice: Choice, reply: Sequence[Message]
    ) -> tuple[str, Note, list[int]] | None:
        if not (turn.memory and turn.profile and turn.prompt):
            return None
        *_, key = reply_keys(turn.memory.scope, [*turn.transcript, *repair(reply, turn.profile)[0]])
        fingerprint = turn.memory.fingerprint if turn.options.policy.tokens is Tokens.SAMPLED else None
        text = "".join(map(text_of, reply))
        note = note_of(choice.reply, text, len(choice.prompt), turn.profile, fingerprint, turn.prompt.dropped)
        return key, note, [*choice.prompt, *choice.reply.tokens] if note.sample else []
