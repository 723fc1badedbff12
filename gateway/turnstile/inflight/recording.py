"""A live turn's part in a trajectory.

Every choice that the engine was given is recorded once. One that its client gets is recorded before its last
chunk, and if that fails the client gets the error instead. Any other, as after a hang-up, is recorded at the
turn's close.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from turnstile.errors import Failure, NotFound, Refusal
from turnstile.history.policy import Fallback
from turnstile.history.prompt import Prompt
from turnstile.inflight.engine import Choice
from turnstile.sessions.commit import Noted
from turnstile.sessions.notebook import StoredNote
from turnstile.sessions.trajectories.notes import TreeNotes, parent_of
from turnstile.sessions.trajectories.stored import Mark, Trajectory
from turnstile.sessions.trajectories.tree import Outcome, Output, Parent, Sampling
from turnstile.stops.endings import Cause, Ending

logger = logging.getLogger(__name__)

_FINISH_REASONS = {Cause.END_OF_TURN: "stop", Cause.STOP: "stop", Cause.ABORT: "abort", Cause.ERROR: "error"}
"""As chat completions have them. Whatever else cuts a reply is `length` there."""


class Recording:
    """`begin`, `admit` each choice, perhaps `commit` it, and always `close`. Until `begin`, it only reads."""

    def __init__(self, trajectory: Trajectory) -> None:
        self.notes = TreeNotes(trajectory.tree)
        self._trajectory = trajectory
        self._mark: Mark | None = None
        self._is_marked = False
        self._unrecorded: dict[Choice, tuple[Parent | None, Fallback | None]] = {}
        self._writing: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        self._mark, self._is_marked = await self._trajectory.begin(), True

    def admit(self, choice: Choice, prompt: Prompt | None, fallback: Fallback | None) -> None:
        if self._mark:
            self._unrecorded[choice] = parent_of(prompt.base) if prompt and prompt.base else None, fallback

    async def commit(self, reply_id: str | None, choice: Choice, noted: Noted | None, *, calls: bool) -> None:
        """Record a choice that the client gets, after any that called built-in tools before it."""
        rounds = [other for other in self._unrecorded if other.engine_group != choice.engine_group]
        samplings = [self._sampling(reply_id, earlier, calls=True) for earlier in rounds]
        samplings.append(self._sampling(reply_id, choice, noted, calls=calls))
        for taken in (*rounds, choice):
            del self._unrecorded[taken]
        # A hang-up cancels the caller. The write has to go on, or nobody would know whether it was made.
        self._writing = asyncio.create_task(self._write(samplings, is_last=not self._unrecorded))
        await asyncio.shield(self._writing)

    async def close(self, reply_id: str | None) -> None:
        if self._mark is None:
            return
        try:
            if self._writing:
                await self._writing
            # A paused engine turns a choice away before it has sampled anything.
            left = [
                one for one in self._unrecorded if one.reply.tokens or _ending(one).cause is not Cause.ERROR
            ]
            await self._write([self._sampling(reply_id, choice) for choice in left], is_last=True)
            if self._is_marked:
                await self._trajectory.end(self._mark)
        except NotFound:
            pass
        except Refusal as refusal:
            logger.warning("Request %.200r is lost to its trajectory: %s", reply_id, refusal)
        finally:
            await self._mark.lease.give_up()

    async def _write(self, samplings: Sequence[Sampling], *, is_last: bool) -> None:
        with suppress(NotFound):  # The trajectory was deleted while the turn ran.
            for sampling in samplings:
                ends = is_last and sampling is samplings[-1]
                await self._trajectory.add(sampling, self._mark if ends else None)
                self._is_marked = not ends

    def _sampling(
        self, reply_id: str | None, choice: Choice, noted: Noted | None = None, *, calls: bool = False
    ) -> Sampling:
        (parent, fallback), ending = self._unrecorded[choice], _ending(choice)
        finish_reason = _FINISH_REASONS.get(ending.cause, "length")
        if ending.cause is Cause.END_OF_TURN and calls:
            finish_reason = "tool_calls"
        outcome = Outcome(reply_id, choice.index, finish_reason, ending.stop_reason, fallback)
        note = noted and StoredNote(*noted[:2])
        return Sampling(outcome, choice.prompt, _output(choice), parent, note)


def _output(choice: Choice) -> Output:
    tokens = choice.reply.tokens
    logprobs = (choice.logprobs or [])[: len(tokens)]
    if len(logprobs) < len(tokens):
        raise Failure("The engine did not give a logprob for every token, so this cannot be recorded.")
    if choice.thinking_budget:
        for position in choice.thinking_budget.forced(choice.prompt, tokens):
            logprobs[position] = None
    return Output.of(tokens, logprobs)


def _ending(choice: Choice) -> Ending:
    """One that has none by the turn's close is about to be aborted."""
    return choice.ending or Ending(Cause.ERROR)
