"""The life of a turn, which is a request and its reply. Its verbs stand in the order in which they happen.

A turn has one choice for each reply that the engine generates. The rules:

1. Every choice ends once, in `finish`, which counts it. It gets there from `advance` if the model, a stop
   or the engine ended it, and from `abort`, `hang_up` or `fail` if anything else did. Under
   `loop_in_reasoning: close`, a reply's first loop does not end it if its thought can be closed instead.

2. The first abort's cause stands. It ends the choices that the engine has, and any that it is sent later.

3. An aborted turn whose client is still there is *cut*. The client gets the text so far, and that text is
   committed like any other reply.

4. A turn that failed, or whose client hung up, is *discarded*. Nothing of it joins a history, because its
   client will retry and would otherwise find the turn there twice. A background response has no client to
   lose, once it has been announced. Under `on_disconnect: keep`, a hang-up only cuts the turn.

5. A stored turn is committed in one write, before its last chunk is sent. Once that write has begun, only
   its failure can change the outcome, and it is retried for `commit_time`. A client is never told that a turn
   was stored unless it was, nor to retry one that may have been.

6. `close` always comes, and leaves nothing running.

Events race: a deadline may fire just after the last token, or a client may leave during the commit. So
an event that `_TRANSITIONS` does not list for the current state has come too late, and changes nothing.
"""

import asyncio
import logging
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

from turnstile import metrics
from turnstile.apis import Api
from turnstile.errors import Failure, Refusal
from turnstile.history.messages import Message, has_media
from turnstile.history.policy import Fallback, Policy, Tokens
from turnstile.history.profile import Profile
from turnstile.history.prompt import Memory, Prompt, build, repair
from turnstile.history.resuming import resume
from turnstile.history.siblings import Decode
from turnstile.history.template import Template
from turnstile.history.truncation import Shortened, Window
from turnstile.inflight.engine import Choice
from turnstile.inflight.noting import Noting, item_ids
from turnstile.inflight.options import Options, downgrade
from turnstile.inflight.recording import Recording
from turnstile.inflight.reports import Reports
from turnstile.pacing import wait_in_line
from turnstile.sessions.codec import folder_of
from turnstile.sessions.commit import Noted
from turnstile.sessions.continuation import Continuation, as_message, without_empty_replies
from turnstile.sessions.holders import held
from turnstile.sessions.items import Item, for_a_prompt, from_messages
from turnstile.sessions.repeats import CLAIM, Result
from turnstile.sessions.responses import failed
from turnstile.sessions.sealing import Seal
from turnstile.sessions.session import Session, Sessions
from turnstile.stops.endings import Cause, Ending
from turnstile.stops.reply import Span

logger = logging.getLogger(__name__)

_State = Enum("_State", "OPEN CUT COMMITTING COMMITTED DISCARDED CLOSED")
_Event = Literal["abort", "hang_up", "fail", "commit", "stored", "close"]

_LIVE: Mapping[_Event, _State] = {
    "hang_up": _State.DISCARDED,
    "fail": _State.DISCARDED,
    "commit": _State.COMMITTING,
    "close": _State.CLOSED,
}
_TRANSITIONS: Mapping[_State, Mapping[_Event, _State]] = {
    _State.OPEN: {"abort": _State.CUT, **_LIVE},
    _State.CUT: _LIVE,
    _State.COMMITTING: {"stored": _State.COMMITTED, "fail": _State.DISCARDED, "close": _State.CLOSED},
    _State.COMMITTED: {"close": _State.CLOSED},
    _State.DISCARDED: {"close": _State.CLOSED},
    _State.CLOSED: {},
}


@dataclass(eq=False)
class Turn:
    """Anyone may read its fields. Only its own verbs write them."""

    api: Api
    owner: str | None
    """None on a route that no API key guards."""
    options: Options
    request_id: str | None = None
    """The caller's `X-Request-Id`."""
    state: MutableMapping[str, Any] = field(default_factory=dict)
    """The ASGI request's state."""
    created_at: float = field(default_factory=time.time)

    # What it gathers on the way.
    session: Session | None = None
    declared: Sequence[Item] = field(default=(), kw_only=True)
    """Its `additional_tools` items, which vLLM takes out of the request before any hook sees it."""
    seal: Seal | None = field(default=None, kw_only=True)
    """For its reasoning, if it asked for `encrypted_content`."""
    id: str | None = None
    profile: Profile | None = None
    """None for a raw completion."""
    memory: Memory | None = None
    recalled: Sequence[Item] = field(default=(), kw_only=True)
    """The stored items that its prompt begins with."""
    given: Sequence[Item] = field(default=(), kw_only=True)
    """The items that its request brought, before vLLM made up an id for each that had none."""
    transcript: Sequence[Message] = ()
    prompt: Prompt | None = None
    history_fallback: Fallback | None = field(default=None, kw_only=True)
    """Why its prompt was not built under the policy in force."""
    prompts_begun: int = 0
    choices: list[Choice] = field(default_factory=list)
    response: Mapping[str, Any] | None = None
    """The latest state of a Responses API object."""
    done: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once `response` is final."""

    # Why it was cut or discarded.
    refusal: Refusal | None = None
    aborted: Cause | None = None
    client_gone: bool = False

    worker: asyncio.Task[None] | None = None
    """Carries on a background response once its request has been answered."""

    def __post_init__(self) -> None:
        self.history_fallback = self.options.policy.fallback
        self._state = _State.OPEN
        self._end_choices: Callable[[Turn, Cause], None] = lambda turn, cause: None
        self._deadline: asyncio.TimerHandle | None = None
        self._interrupt = asyncio.Event()
        self._noting: Noting | None = None
        self._recording: Recording | None = None
        self._announced = False
        self._finished = 0
        self._reports = Reports(self.request_id)

    @property
    def unfinished(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.ending is None]

    @property
    def cancellable(self) -> bool:
        """Beam search is a series of one-token requests, which vLLM drives and we leave alone."""
        return self.api.row.generates and not self.options.beam_search

    @property
    def dropped_turns(self) -> int | None:
        """How many turns truncation left out, if it was asked for."""
        return self.prompt.dropped if self.prompt and self.options.truncate else None

    @property
    def dropped_steps(self) -> int | None:
        """And how many steps of the turns that stayed."""
        return self.prompt.dropped_steps if self.prompt and self.options.truncate else None

    @property
    def continuation(self) -> Continuation | None:
        return self.session.continuation if self.session else None

    @property
    def holder(self) -> str | None:
        """The id of the conversation or response in which its items can be found afterwards."""
        storage = self.options.storage
        return storage.conversation or (self.id if storage.store else None)

    @property
    def is_keyed(self) -> bool:
        """Whether it came with an `Idempotency-Key`, and stores something."""
        return bool(self.session and self.session.claim)

    @property
    def is_recorded(self) -> bool:
        """Whether what is sampled for it joins a trajectory."""
        return bool(self.options.trajectory) and self.api.row.generates and not self.options.storage.read_only

    @property
    def is_being_stored(self) -> bool:
        """Whether its reply has ended, and is on its way to the store."""
        if self.is_recorded:  # Even if it was discarded.
            return not self.unfinished
        return self.options.storage.writes and self._state in (_State.CUT, _State.COMMITTING)

    @property
    def _name(self) -> str | None:
        return self.id or self.request_id

    def _move(self, event: _Event) -> bool:
        """False if the event has come too late."""
        if state := _TRANSITIONS[self._state].get(event):
            self._state = state
        return state is not None

    # Open

    def open(self, end_choices: Callable[["Turn", Cause], None]) -> None:
        """Start the deadline. On an abort, `end_choices` ends the choices that the engine has."""
        self._end_choices = end_choices
        if (seconds := self.options.max_time) is not None:
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.abort, Cause.DEADLINE)

    async def load(self, sessions: Sessions | None) -> None:
        """Lock and read the stored history that the request continues, if there is one."""
        if self.options.storage:
            assert sessions is not None
            assert self.owner is not None
            self.session = Session(sessions, self.owner, self.options.storage, self.state.get(CLAIM))
            await self.session.open()
        if self.options.trajectory:
            assert sessions is not None
            assert self.owner is not None
            self._recording = Recording(await sessions.trajectories.open(self.owner, self.options.trajectory))
            if self.is_recorded:
                await self._recording.begin()

    def declare(self, items: Sequence[Item]) -> None:
        self.declared = items

    def take_items(self, items: Sequence[Item]) -> None:
        self.given = items if self.options.policy.needs_notes else ()

    def seal_with(self, seal: Seal | None) -> None:
        self.seal = seal

    # Build the prompt

    def recall(
        self, inputs: Sequence[Item], field: str, *, continues: bool, from_text: bool
    ) -> Sequence[Item]:
        """Take the request's own items, and return the stored ones that go before them in the prompt.

        If it `continues` and has no items, a cut reply at the end becomes the `continuation`.
        """
        assert self.session is not None
        self.session.take(held(inputs, self.holder), field, continues=continues)
        if continues and not inputs:
            self.session.resume(from_text=from_text)
        self.recalled = for_a_prompt(without_empty_replies(self.session.history, self.options.policy))
        return self.recalled

    async def build_prompt(
        self,
        messages: Sequence[Message],
        profile: Profile,
        template: Template,
        window: Window | None,
        sessions: Sessions | None,
        escape: Callable[[Sequence[Span]], Awaitable[str]] | None = None,
        decode: Decode | None = None,
    ) -> Prompt:
        """Apply the history policy to the transcript. `escape` gives the prompt's text for a cut reply."""
        policy = self.options.policy
        if policy != Policy() and has_media(messages):
            policy = downgrade(policy, Fallback.MEDIA, self.api)
            self.history_fallback = policy.fallback
        self.profile = profile
        self.transcript, repaired = repair(messages, profile)
        notebook = None
        if policy.needs_notes:
            assert sessions is not None
            owner, private = self.owner or "", self.options.storage.private
            notebook = (
                self.session.notebook if self.session else sessions.notebook(owner=owner, private=private)
            )
            scope = folder_of("scope", owner, self.options.model)
            notes = self._recording.notes if self._recording else notebook
            items = item_ids(self.recalled, self.given)
            self.memory = Memory(notes, scope, template.fingerprint, items, None if self.recalled else decode)

        async def under_policy(messages: Sequence[Message], template: Template) -> Prompt:
            return await build(messages, policy, profile, template, self.memory, window)

        if (cut := self.continuation) and cut.raw:
            text = await escape(cut.written) if escape else cut.raw
            self.prompt = await resume(under_policy, self.transcript, template, cut.message, text)
        else:
            self.prompt = await under_policy(self.transcript, template)
        if notebook and self.memory:
            with_ids = policy.tokens is Tokens.SAMPLED
            self._noting = Noting(
                notebook, self.memory, profile, self.transcript, self.prompt, with_ids, self.is_recorded
            )
        if self.api.row.generates:
            metrics.markers_repaired.inc(repaired)
        if self.prompt.fallback:
            self._fall_back(self.prompt.fallback)
        return self.prompt

    def take_shortened(self, kept: Shortened) -> None:
        """In place of `build_prompt`, for a prompt that no template renders and so no policy applies to."""
        self.prompt = Prompt(kept.messages, dropped=kept.turns, dropped_steps=kept.steps)

    def check_prompt(self, ids: Sequence[int]) -> None:
        """vLLM may cut the sampled ids, or put a request's own in their place. `ids` are what it made."""
        if self.prompt and (built := self.prompt.ids) is not None and list(ids) != built:
            self.prompt = replace(self.prompt, base=None)
            self._fall_back(Fallback.TRUNCATED if len(ids) < len(built) else Fallback.CHANGED)

    def _fall_back(self, reason: Fallback) -> None:
        self.options.policy.allow(reason)
        self.history_fallback = reason
        if self.api.row.generates:
            metrics.history_fallbacks.labels(reason).inc()

    def begin(self, reply_id: str, response: Mapping[str, Any] | None = None) -> None:
        """Take the id by which the client knows the reply, and on the Responses API its first state."""
        self.id, self.response = reply_id, response or self.response

    def detach(self, work: Coroutine[Any, Any, None]) -> None:
        """Go on in the background, where `work` reads the reply in the client's place."""
        self.worker = asyncio.create_task(work)

    async def announce(self) -> bool:
        """Let a background response be polled. False if it has failed, or its client has left, instead."""
        if self.session and self.response and not self.refusal:
            try:
                await self.session.announce(self.response)
            except Refusal as refusal:
                await self.fail(refusal)
        self._announced = self._state is not _State.DISCARDED
        return self._announced

    # Admit

    @asynccontextmanager
    async def admit(self, choices: int = 1) -> AsyncIterator[Callable[[Choice], None]]:
        """Within this, one prompt is sent to the engine. Call what it gives with each of its `choices`."""
        self.prompts_begun += 1
        await wait_in_line((self.prompts_begun - 1) * choices)
        if self._state is _State.CLOSED:
            raise Failure("The request was over before the engine got it.")
        self._reports.fallback(self._name, self.history_fallback)  # Only now does the reply have an id.
        if self.prompt and self.options.truncate:
            self._reports.truncation(self._name, self.prompt)
        entering: list[Choice] = []

        def add(choice: Choice) -> None:
            choice.kept = self.options.storage.keep
            entering.append(choice)
            self.choices.append(choice)
            if self._recording:
                self._recording.admit(choice, self.prompt, self.history_fallback)

        try:
            yield add
        finally:
            for choice in entering:
                choice.admitted = True
            if self.aborted:
                self._end_choices(self, self.aborted)

    # Advance

    def advance(self, choice: Choice, tokens: Sequence[int], ended: Cause | None = None) -> int:
        """Take one step's tokens, and return how many of them belong to the reply.

        `ended` is given if the engine itself has ended the choice with this step. If the step leaves
        `choice.forced` set, those ids follow the kept ones, and the engine has to go on from them.
        """
        try:
            kept = choice.reply.advance(tokens, engine_stopped=ended is Cause.END_OF_TURN)
            cause = choice.reply.ending.cause if choice.reply.ending else ended
            if cause is Cause.LOOP and self._close_thought(choice):
                ended = None
        except Exception:
            # This runs in the one task that serves every stream, so nothing may escape it.
            logger.exception("Matching failed, and request %.200r with it.", self.id)
            self.finish(choice, Ending(Cause.ERROR))
            return 0
        if ending := choice.reply.ending or (ended and Ending(ended)):
            self.finish(choice, ending)
        return kept

    def _close_thought(self, choice: Choice) -> bool:
        # The rounds between built-in tools are choices too, but they make up one reply.
        rounds = [one for one in self.choices if one is choice or one.engine_group != choice.engine_group]
        if any(one.forced for one in rounds) or not choice.find_marker:
            return False
        if marker := choice.find_marker(choice):
            sampled = len(choice.reply.tokens)
            choice.forced = marker[: choice.reply.close_thought(marker)]
            if choice.logprobs is not None:
                choice.logprobs[sampled:] = [None] * len(choice.forced)
            self._reports.closed_thought(self._name, sampled)
        return bool(marker)

    # Abort

    def abort(self, cause: Cause) -> None:
        """End the reply now. A stalled reader is no reason to end a background response."""
        if self.cancellable and not (self._announced and cause is Cause.STALLED) and self._move("abort"):
            self._cut(cause)

    def hang_up(self, cause: Cause = Cause.DISCONNECT) -> None:
        """The client has left, or has been dropped for not reading."""
        if self._announced:
            return
        if self.options.storage.keep:
            self.abort(cause)
        elif self._move("hang_up"):
            self.client_gone = True
            self._cut(cause)

    async def fail(self, refusal: Refusal | None = None) -> None:
        """The client gets an error instead of the reply. A background response keeps `refusal` for it."""
        if self._move("fail"):
            self.refusal = refusal = refusal or Failure()
            self._cut(Cause.ERROR)
            if self.response:
                self.response = failed(self.response, refusal)
                if self.session:
                    await self.session.fail(self.response)

    async def wait_for_abort(self) -> None:
        """For work between two choices, such as a built-in tool's, which the engine cannot end."""
        await self._interrupt.wait()

    def _cut(self, cause: Cause) -> None:
        if self.cancellable and self.aborted is None:
            self.aborted = cause
            self._interrupt.set()
            self._end_choices(self, cause)

    # Finish

    def finish(self, choice: Choice, ending: Ending) -> None:
        """The one way in which a choice ends."""
        if choice.ending:
            return
        choice.ending, choice.ended_at = ending, time.time()
        self._reports.ending(choice, ending.cause)
        self._finished += 1
        if self._finished == len(self.choices):
            for cause in {choice.ending.cause for choice in self.choices if choice.ending}:
                self._reports.abort(self._name, cause, self.choices)

    # Commit

    async def commit(
        self,
        choice: Choice,
        reply: Sequence[Message],
        items: Sequence[Item] | None = None,
        response: Mapping[str, Any] | None = None,
        result: Result | None = None,
    ) -> None:
        """Keep a finished `reply` as the client saw it. If this raises, the client must get the error.

        `result` is what a repeat of a chat that `is_keyed` is answered with.
        """
        if self.client_gone:
            return
        try:
            await self._store(choice, reply, items, response, result)
        except Refusal as refusal:
            await self.fail(refusal)
            raise
        if response:
            self.response = response
            self.done.set()

    async def _store(
        self,
        choice: Choice,
        reply: Sequence[Message],
        items: Sequence[Item] | None,
        response: Mapping[str, Any] | None,
        result: Result | None,
    ) -> None:
        if choice.ending is None:
            logger.error("Request %.200r came to its commit with no ending.", self.id)
        if choice.ending is None or choice.ending.cause is Cause.ERROR:
            raise Failure
        if self.options.storage.read_only:
            return
        if self.session:
            if not self._move("commit"):
                raise self.refusal or Failure()
            outputs = held(items or from_messages(reply), self.holder)
            finished = choice.ending.cause in (Cause.END_OF_TURN, Cause.STOP)
            is_cut = not finished or outputs[-1].get("status") == "incomplete"
            written = choice.reply.written(choice.reply.before_stop()) if is_cut else []
            if earlier := self.continuation:
                outputs, written = earlier.whole(outputs), [*earlier.written, *written]
                reply = [as_message(outputs)]
            if is_cut:
                outputs[-1] = {**outputs[-1], "status": "incomplete"}
            cut = written if is_cut and self.profile and len(self.choices) == 1 else None
            noted = await self._record(choice, reply, response, outputs)
            await self.session.commit(outputs, noted, response, cut, result)
            self._move("stored")
        elif (noted := await self._record(choice, reply, response)) and self._noting:
            await self._noting.write(noted, reply)

    async def _record(
        self,
        choice: Choice,
        reply: Sequence[Message],
        response: Mapping[str, Any] | None,
        stored: Sequence[Item] = (),
    ) -> Noted | None:
        """The reply's note, unless a trajectory has taken it together with the choice."""
        if self._recording is None:
            return self._noting.note(choice, reply, response) if self._noting else None
        # Conversations share a trajectory's notes, so the ids of their items have to tell them apart.
        items = response["output"] if response else stored
        calls = any(message.get("tool_calls") for message in reply)
        calls = calls or any(item["type"] == "function_call" for item in items)
        noted = self._noting.note(choice, reply, {"output": items}) if self._noting else None
        await self._recording.commit(self.id, choice, noted, calls=calls)
        return None

    # Close

    async def unload(self) -> None:
        """Give up what `load` took, once a background response has run to its end."""
        try:
            if self.worker:
                await self.worker
        finally:
            if self.session:
                if "commit" in _TRANSITIONS[self._state] and not self.options.storage.read_only:
                    logger.error("Request %.200r ended with neither a commit nor an error.", self.id)
                    await self.fail()
                await self.session.close()
                if self._state is _State.DISCARDED and self.response:
                    await self.session.discard(self.response["id"])
            if self._recording:
                await self._recording.close(self.id)

    def close(self) -> None:
        """Nobody is reading any more, so whatever still runs is aborted."""
        if self._move("close") and self.aborted and not (self.choices or self.refusal):
            metrics.endings.labels(self.aborted).inc()  # It never reached the engine.
            self._reports.abort(self._name, self.aborted, ())
        self._cut(Cause.ERROR)
        if self.api.row.generates:
            self._reports.fallback(self._name, self.history_fallback)
        if self._deadline:
            self._deadline.cancel()
        self.done.set()


current_turn: ContextVar[Turn | None] = ContextVar("turnstile_turn", default=None)
"""Carries the turn through vLLM's own code, from intake to the hooks."""
