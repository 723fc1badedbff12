"""The life of a turn, which is one request and its reply. Start reading the project here.

The methods of `Turn` stand in the order in which a request meets them:

    open      Start the deadline, then lock and read any stored history.
    prompt    Build the prompt from the messages, under the history policy.
    admit     Send the prompt to the engine. Each reply that the engine generates for it is a *choice*.
    advance   Run the tokens of each engine step through the stops and the loop guard.
    abort     Perhaps end the turn early, from outside: a cancel, a deadline, a hang-up or an error.
    finish    End a choice, and report it to the metrics and the log.
    commit    Store the reply as the client saw it.
    close     Release whatever the turn holds.

`Gateway.serving` opens and closes a turn. In between, the hooks in `turnstile_vllm` call the other methods
as vLLM works on the request. The rules:

1. Every choice ends exactly once, in `finish`. If the model, a stop, the loop guard or the engine ended it,
   `advance` calls `finish`. Any other ending begins in `abort`, `hang_up` or `fail`. (Under
   `loop_in_reasoning: close`, a reply survives its first loop if the looping thought can be closed instead.)

2. If a turn is aborted more than once, the first cause counts. The abort ends the choices that the engine
   already has, and also any choice that is admitted later.

3. If a turn is aborted while its client is still connected, the turn is *cut*. The client gets the text so
   far, and that text is committed like any other reply.

4. If a turn fails, or its client hangs up, the turn is *discarded*: nothing of it joins a history. The client
   is expected to retry, and the history would otherwise hold the turn twice. There are two exceptions. A
   background response ignores a hang-up once it has been announced, that is, once it can be polled. And under
   `on_disconnect: keep`, a hang-up only cuts the turn.

5. A stored turn is committed in one write, before its last chunk is sent. Once that write has begun, the turn
   is stored unless the write itself fails, and the write is retried for up to `commit_time`. A client is
   never told that a turn was stored unless it was, and never told to retry a turn that may have been stored.

6. `close` is always called, and leaves nothing running.

Events can race: a deadline may fire just after the last token, or a client may leave during the commit.
`_TRANSITIONS` lists the events that each state accepts. Any other event has come too late, and is ignored.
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
from turnstile.errors import Refusal, ServerError
from turnstile.history.messages import Message, has_media
from turnstile.history.policy import Fallback, Policy, Tokens
from turnstile.history.profile import Profile
from turnstile.history.prompt import Memory, Prompt, build, repair
from turnstile.history.resuming import resume
from turnstile.history.siblings import Decode
from turnstile.history.template import Template
from turnstile.history.truncation import Shortened, Window
from turnstile.inflight.engine import Choice
from turnstile.inflight.noting import NoteMaker, item_ids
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

_WHILE_RUNNING: Mapping[_Event, _State] = {
    "hang_up": _State.DISCARDED,
    "fail": _State.DISCARDED,
    "commit": _State.COMMITTING,
    "close": _State.CLOSED,
}
_TRANSITIONS: Mapping[_State, Mapping[_Event, _State]] = {
    _State.OPEN: {"abort": _State.CUT, **_WHILE_RUNNING},
    _State.CUT: _WHILE_RUNNING,
    _State.COMMITTING: {"stored": _State.COMMITTED, "fail": _State.DISCARDED, "close": _State.CLOSED},
    _State.COMMITTED: {"close": _State.CLOSED},
    _State.DISCARDED: {"close": _State.CLOSED},
    _State.CLOSED: {},
}


@dataclass(eq=False)
class Turn:
    """One request and its reply. Other code may read the fields, but changes them only through methods."""

    api: Api
    owner: str | None
    """None on a route that no API key guards."""
    options: Options
    request_id: str | None = None
    """The caller's `X-Request-Id`."""
    state: MutableMapping[str, Any] = field(default_factory=dict)
    """The ASGI request's state."""
    created_at: float = field(default_factory=time.time)

    # Filled in as the turn goes on.
    session: Session | None = None
    """The turn's access to stored history. None unless the request reads or writes any."""
    declared: Sequence[Item] = field(default=(), kw_only=True)
    """The request's `additional_tools` items. vLLM removes them from the request before any hook runs."""
    seal: Seal | None = field(default=None, kw_only=True)
    """Encrypts the reply's reasoning, if the client is to get it as `encrypted_content`."""
    id: str | None = None
    """The id by which the client knows the reply."""
    profile: Profile | None = None
    """None for a raw completion."""
    memory: Memory | None = None
    """Where the notes of earlier replies are found. None unless the history policy needs notes."""
    recalled: Sequence[Item] = field(default=(), kw_only=True)
    """The stored items that the prompt begins with."""
    given: Sequence[Item] = field(default=(), kw_only=True)
    """The request's items as the client sent them, before vLLM makes up an id for each that has none."""
    transcript: Sequence[Message] = ()
    """The messages that the prompt is built from, with markers removed from the ends of resent replies."""
    prompt: Prompt | None = None
    history_fallback: Fallback | None = field(default=None, kw_only=True)
    """Why the prompt could not be built under the history policy. None if it could."""
    prompts_begun: int = 0
    """How many prompts have entered `admit`. A batch has several, and so has a reply with built-in tools."""
    choices: list[Choice] = field(default_factory=list)
    response: Mapping[str, Any] | None = None
    """On the Responses API, the latest state of the response object."""
    done: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once `response` is final, or at the latest when the turn closes."""

    # Why the turn was cut or discarded.
    refusal: Refusal | None = None
    aborted: Cause | None = None
    client_gone: bool = False

    worker: asyncio.Task[None] | None = None
    """The task that runs a background response, which goes on after its HTTP request has been answered."""

    def __post_init__(self) -> None:
        self.history_fallback = self.options.policy.fallback
        self._state = _State.OPEN
        self._end_choices: Callable[[Turn, Cause], None] = lambda turn, cause: None
        self._deadline: asyncio.TimerHandle | None = None
        self._abort_event = asyncio.Event()
        self._note_maker: NoteMaker | None = None
        self._recording: Recording | None = None
        self._announced = False
        self._finished = 0
        self._reports = Reports(self.request_id)

    @property
    def unfinished(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.ending is None]

    @property
    def cancellable(self) -> bool:
        """Whether it can be aborted. A beam search cannot: vLLM runs it as a series of one-token requests."""
        return self.api.row.generates and not self.options.beam_search

    @property
    def dropped_turns(self) -> int | None:
        """How many of the oldest turns were dropped. None unless the request asked for truncation."""
        return self.prompt.dropped if self.prompt and self.options.truncate else None

    @property
    def dropped_steps(self) -> int | None:
        """How many steps were dropped from the remaining turns. None unless truncation was asked for."""
        return self.prompt.dropped_steps if self.prompt and self.options.truncate else None

    @property
    def continuation(self) -> Continuation | None:
        """The stored cut reply that this turn continues, if there is one."""
        return self.session.continuation if self.session else None

    @property
    def holder(self) -> str | None:
        """The id of the conversation or response in which the turn's items will be stored."""
        storage = self.options.storage
        return storage.conversation or (self.id if storage.store else None)

    @property
    def is_idempotent(self) -> bool:
        """Whether the request has an `Idempotency-Key` and stores something."""
        return bool(self.session and self.session.claim)

    @property
    def is_recorded(self) -> bool:
        """Whether the turn's tokens are recorded in a trajectory."""
        return bool(self.options.trajectory) and self.api.row.generates and not self.options.storage.read_only

    @property
    def is_being_stored(self) -> bool:
        """Whether the reply has ended, and is still to be written to the store."""
        if self.is_recorded:  # A trajectory records even a discarded turn.
            return not self.unfinished
        return self.options.storage.writes and self._state in (_State.CUT, _State.COMMITTING)

    @property
    def _name(self) -> str | None:
        return self.id or self.request_id

    def _move(self, event: _Event) -> bool:
        """Change state according to `_TRANSITIONS`. Returns False if the event has come too late."""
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
        """Lock and read the stored history that the request continues, and open its trajectory, if any."""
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
        """Only notes need these items, so they are not kept under a policy that uses no notes."""
        self.given = items if self.options.policy.needs_notes else ()

    def seal_with(self, seal: Seal | None) -> None:
        self.seal = seal

    # Prompt

    def recall(
        self, inputs: Sequence[Item], field: str, *, continues: bool, from_text: bool
    ) -> Sequence[Item]:
        """Give the request's own items to the session, and return the stored items that precede them.

        `field` names the part of the request that holds `inputs`. `continues` says that the reply is to
        extend the last message. If there are no `inputs`, that is a cut reply at the end of the stored
        history, which becomes the `continuation`. `from_text` says that the model's template renders text,
        so that the cut reply's exact text can be put in the prompt.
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
        """Build the prompt for `messages` under the history policy, truncated to `window` if one is given.

        If the turn continues a cut reply, `escape` turns that reply into text for the prompt.
        """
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
            self._note_maker = NoteMaker(
                notebook, self.memory, profile, self.transcript, self.prompt, with_ids, self.is_recorded
            )
        if self.api.row.generates:
            metrics.markers_repaired.inc(repaired)
        if self.prompt.fallback:
            self._fall_back(self.prompt.fallback)
        return self.prompt

    def take_shortened(self, kept: Shortened) -> None:
        """Replaces `build_prompt` for Harmony. No chat template renders its prompts, so no policy applies."""
        self.prompt = Prompt(kept.messages, dropped=kept.turns, dropped_steps=kept.steps)

    def check_prompt(self, ids: Sequence[int]) -> None:
        """Report a fallback if `ids`, which vLLM will send to the engine, are not the ids that we built.

        vLLM may have truncated our ids, or replaced them with ids that came in the request.
        """
        if self.prompt and (built := self.prompt.ids) is not None and list(ids) != built:
            self.prompt = replace(self.prompt, base=None)
            self._fall_back(Fallback.TRUNCATED if len(ids) < len(built) else Fallback.CHANGED)

    def _fall_back(self, reason: Fallback) -> None:
        """Count a fallback. Raises `Refusal` instead if the policy is strict."""
        self.options.policy.allow(reason)
        self.history_fallback = reason
        if self.api.row.generates:
            metrics.history_fallbacks.labels(reason).inc()

    def begin(self, reply_id: str, response: Mapping[str, Any] | None = None) -> None:
        """Set the reply's id and, on the Responses API, the first state of the response object."""
        self.id, self.response = reply_id, response or self.response

    def detach(self, work: Coroutine[Any, Any, None]) -> None:
        """Make this a background response. `work` reads the reply in place of the client."""
        self.worker = asyncio.create_task(work)

    async def announce(self) -> bool:
        """Store a background response so that it can be polled. False if the turn has been discarded."""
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
        """Wraps the sending of one prompt to the engine, which will generate `choices` replies to it.

        Yields a function that the caller must call with each `Choice`.
        """
        self.prompts_begun += 1
        await wait_in_line((self.prompts_begun - 1) * choices)
        if self._state is _State.CLOSED:
            raise ServerError("The request ended before it reached the engine.")
        # These are logged here, and not while the prompt is built, because the reply had no id then.
        self._reports.fallback(self._name, self.history_fallback)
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
        """Take the tokens of one engine step, and return how many of them belong to the reply.

        `ended` is given if the engine itself has ended the choice with these tokens. If this call closes a
        looping thought, it sets `choice.forced`. Those ids follow the tokens that were kept, and the caller
        must make the engine continue from them.
        """
        try:
            kept = choice.reply.advance(tokens, engine_stopped=ended is Cause.END_OF_TURN)
            cause = choice.reply.ending.cause if choice.reply.ending else ended
            if cause is Cause.LOOP and self._close_thought(choice):
                ended = None
        except Exception:
            # One task handles the output of every request, so an exception here would fail them all.
            logger.exception("Matching failed, and request %.200r with it.", self.id)
            self.finish(choice, Ending(Cause.ERROR))
            return 0
        if ending := choice.reply.ending or (ended and Ending(ended)):
            self.finish(choice, ending)
        return kept

    def _close_thought(self, choice: Choice) -> bool:
        """Try to end a looping thought with its closing marker. This is done at most once for a reply."""
        # With built-in tools, one reply is a series of choices, each with a prompt of its own.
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
        """Cut the reply now.

        A background response does not depend on its reader, so it ignores `Cause.STALLED`.
        """
        if self.cancellable and not (self._announced and cause is Cause.STALLED) and self._move("abort"):
            self._abort_choices(cause)

    def hang_up(self, cause: Cause = Cause.DISCONNECT) -> None:
        """The client has left, or its connection was closed because it stopped reading."""
        if self._announced:
            return
        if self.options.storage.keep:
            self.abort(cause)
        elif self._move("hang_up"):
            self.client_gone = True
            self._abort_choices(cause)

    async def fail(self, refusal: Refusal | None = None) -> None:
        """Discard the turn, whose client gets an error. A background response stores `refusal` instead."""
        if self._move("fail"):
            self.refusal = refusal = refusal or ServerError()
            self._abort_choices(Cause.ERROR)
            if self.response:
                self.response = failed(self.response, refusal)
                if self.session:
                    await self.session.fail(self.response)

    async def wait_for_abort(self) -> None:
        """Returns once the turn is aborted. For work outside the engine, such as a built-in tool's call."""
        await self._abort_event.wait()

    def _abort_choices(self, cause: Cause) -> None:
        """End the choices that have been admitted. `admit` ends any that come later."""
        if self.cancellable and self.aborted is None:
            self.aborted = cause
            self._abort_event.set()
            self._end_choices(self, cause)

    # Finish

    def finish(self, choice: Choice, ending: Ending) -> None:
        """End a choice, unless it has ended already. Aborts are reported once all the choices have ended."""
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
        """Store a finished `reply` as the client saw it. If this raises, the client must get the error.

        Even a turn that is not stored may leave a note, or be recorded in a trajectory. `result` is given for
        a chat with an `Idempotency-Key`, and is the answer that a repeat of the request will get.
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
            raise ServerError
        if self.options.storage.read_only:
            return
        if self.session:
            if not self._move("commit"):
                raise self.refusal or ServerError()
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
        elif (noted := await self._record(choice, reply, response)) and self._note_maker:
            await self._note_maker.write(noted, reply)

    async def _record(
        self,
        choice: Choice,
        reply: Sequence[Message],
        response: Mapping[str, Any] | None,
        stored: Sequence[Item] = (),
    ) -> Noted | None:
        """Make the reply's note, and return it for the caller to store.

        In a trajectory, the note is recorded together with the choice instead, and None is returned.
        """
        if self._recording is None:
            return self._note_maker.note(choice, reply, response) if self._note_maker else None
        # All conversations in a trajectory share its notes, so a note needs item ids to tell replies apart.
        items = response["output"] if response else stored
        calls = any(message.get("tool_calls") for message in reply)
        calls = calls or any(item["type"] == "function_call" for item in items)
        noted = self._note_maker.note(choice, reply, {"output": items}) if self._note_maker else None
        await self._recording.commit(self.id, choice, noted, calls=calls)
        return None

    # Close

    async def unload(self) -> None:
        """Release what `load` acquired. If this is a background response, wait for it to end first."""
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
        """End the turn. Nobody reads its reply any more, so any choice that still runs is aborted."""
        if self._move("close") and self.aborted and not (self.choices or self.refusal):
            metrics.endings.labels(self.aborted).inc()  # There is no choice for `finish` to count.
            self._reports.abort(self._name, self.aborted, ())
        self._abort_choices(Cause.ERROR)
        if self.api.row.generates:
            self._reports.fallback(self._name, self.history_fallback)
        if self._deadline:
            self._deadline.cancel()
        self.done.set()


current_turn: ContextVar[Turn | None] = ContextVar("turnstile_turn", default=None)
"""The turn being served. It is set before vLLM's route runs, so that our hooks inside vLLM can find it."""
