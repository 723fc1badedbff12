"""Recording a live turn in a trajectory.

Every choice that the engine was given is recorded once. A choice that the client receives is recorded before
its last chunk is sent, and if that fails the client gets an error instead. Any other choice, such as one
whose client hung up, is recorded when the turn closes.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from turnstile.errors import NotFound, Refusal, ServerError
from turnstile.history.policy import Fallback
from turnstile.history.prompt import Prompt
from turnstile.inflight.engine import Choice
from turnstile.sessions.commit import Noted
from turnstile.sessions.notebook import StoredNote
from turnstile.sessions.trajectories.notes import TreeNotes, parent_of
from turnstile.sessions.trajectories.stored import Ticket, Trajectory
from turnstile.sessions.trajectories.tree import Output, Parent, Sampling, TurnOutcome
from turnstile.stops.endings import Cause, Ending

logger = logging.getLogger(__name__)

_FINISH_REASONS = {Cause.END_OF_TURN: "stop", Cause.STOP: "stop", Cause.ABORT: "abort", Cause.ERROR: "error"}
"""The `finish_reason` of each cause, as on chat completions. Every other cause gives `length`."""


class Recording:
    """Call `begin`, then `admit` each choice and perhaps `commit` it, and always `close`.

    Without `begin`, the turn only reads the trajectory's notes, and nothing is recorded.
    """

    def __init__(self, trajectory: Trajectory) -> None:
        self.notes = TreeNotes(trajectory.tree)
        self._trajectory = trajectory
        self._ticket: Ticket | None = None
        self._ticket_is_stored = False
        self._unrecorded: dict[Choice, tuple[Parent | None, Fallback | None]] = {}
        self._writing: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        self._ticket, self._ticket_is_stored = await self._trajectory.begin(), True

    def admit(self, choice: Choice, prompt: Prompt | None, fallback: Fallback | None) -> None:
        if self._ticket:
            self._unrecorded[choice] = parent_of(prompt.base) if prompt and prompt.base else None, fallback

    async def commit(self, reply_id: str | None, choice: Choice, noted: Noted | None, *, calls: bool) -> None:
        """Record a choice that the client receives, after any earlier ones that called built-in tools."""
        rounds = [other for other in self._unrecorded if other.engine_group != choice.engine_group]
        samplings = [self._sampling(reply_id, earlier, calls=True) for earlier in rounds]
        samplings.append(self._sampling(reply_id, choice, noted, calls=calls))
        for taken in (*rounds, choice):
            del self._unrecorded[taken]
        # A hang-up cancels the calling task. Shield the write, or we would not know whether it was made.
        self._writing = asyncio.create_task(self._write(samplings, is_last=not self._unrecorded))
        await asyncio.shield(self._writing)

    async def close(self, reply_id: str | None) -> None:
        if self._ticket is None:
            return
        try:
            if self._writing:
                await self._writing
            # Skip any choice that failed before its first token, as happens when the engine is paused.
            left = [
                one for one in self._unrecorded if one.reply.tokens or _ending(one).cause is not Cause.ERROR
            ]
            await self._write([self._sampling(reply_id, choice) for choice in left], is_last=True)
            if self._ticket_is_stored:
                await self._trajectory.end(self._ticket)
        except NotFound:
            pass
        except Refusal as refusal:
            logger.warning("Request %.200r is lost to its trajectory: %s", reply_id, refusal)
        finally:
            await self._ticket.lease.give_up()

    async def _write(self, samplings: Sequence[Sampling], *, is_last: bool) -> None:
        with suppress(NotFound):  # The trajectory was deleted while the turn ran.
            for sampling in samplings:
                ends = is_last and sampling is samplings[-1]
                await self._trajectory.add(sampling, self._ticket if ends else None)
                self._ticket_is_stored = not ends

    def _sampling(
        self, reply_id: str | None, choice: Choice, noted: Noted | None = None, *, calls: bool = False
    ) -> Sampling:
        (parent, fallback), ending = self._unrecorded[choice], _ending(choice)
        finish_reason = _FINISH_REASONS.get(ending.cause, "length")
        if ending.cause is Cause.END_OF_TURN and calls:
            finish_reason = "tool_calls"
        outcome = TurnOutcome(reply_id, choice.index, finish_reason, ending.stop_reason, fallback)
        note = noted and StoredNote(*noted[:2])
        return Sampling(outcome, choice.prompt, _output(choice), parent, note)


def _output(choice: Choice) -> Output:
    tokens = choice.reply.tokens
    logprobs = (choice.logprobs or [])[: len(tokens)]
    if len(logprobs) < len(tokens):
        raise ServerError(
            "The engine did not give a logprob for every token, so the turn cannot be recorded."
        )
    if choice.thinking_budget:
        for position in choice.thinking_budget.forced(choice.prompt, tokens):
            logprobs[position] = None
    return Output.of(tokens, logprobs)


def _ending(choice: Choice) -> Ending:
    """A choice that has no ending when its turn closes is about to be aborted with `Cause.ERROR`."""
    return choice.ending or Ending(Cause.ERROR)
