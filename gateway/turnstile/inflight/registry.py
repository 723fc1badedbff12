"""The turns that this process is serving, and the one way to abort any of them."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from turnstile import metrics
from turnstile.inflight.turn import Choice, Turn
from turnstile.stops.endings import ABORTS, Cause, Ending

logger = logging.getLogger(__name__)

_LAST_WORDS = 2.0
"""Seconds for replies cut by a shutdown to reach their clients."""


@dataclass(slots=True)
class _Ledger:
    deadline: asyncio.TimerHandle | None
    reported: set[Cause] = field(default_factory=set)
    ended: int = 0


class Inflight:
    def __init__(self) -> None:
        self.draining = False
        self.cut: Callable[[Turn, Cause], None] = lambda turn, cause: None
        """Set by whoever knows the engine: ends the admitted choices there, and reports each to `ended`."""
        self._turns: dict[Turn, _Ledger] = {}
        self._idle = asyncio.Event()
        self._idle.set()

    def __iter__(self) -> Iterator[Turn]:
        return iter(list(self._turns))

    def __len__(self) -> int:
        return len(self._turns)

    def named(self, owner: str, name: str) -> list[Turn]:
        """The owner's turns with this id; a retry may share it with the attempt before."""
        return [
            turn
            for turn in self
            if turn.owner == owner and turn.cancellable and name in (turn.id, turn.request_id)
        ]

    def open(self, turn: Turn) -> None:
        deadline = None
        if turn.options.max_time is not None:
            deadline = asyncio.get_running_loop().call_later(
                turn.options.max_time, self.abort, turn, Cause.DEADLINE
            )
        self._turns[turn] = _Ledger(deadline)
        self._idle.clear()

    def abort(self, turn: Turn, cause: Cause) -> None:
        """The first cause stands. A choice that the engine admits later is cut on admission."""
        if turn.aborted is None and turn.cancellable:
            turn.aborted = cause
            self.cut(turn, cause)

    def ended(self, turn: Turn, choice: Choice, ending: Ending) -> None:
        choice.ending = ending
        metrics.endings.labels(ending.cause).inc()
        if choice.reply.looped:
            metrics.loops.inc()
        if ending.cause in ABORTS:
            metrics.aborted_prompt_tokens.labels(ending.cause).inc(len(choice.prompt))
            metrics.aborted_generated_tokens.labels(ending.cause).inc(len(choice.reply.tokens))
        if ledger := self._turns.get(turn):
            ledger.ended += 1
            if ledger.ended == len(turn.choices):
                for cause in {choice.ending.cause for choice in turn.choices if choice.ending} & ABORTS:
                    _report(turn, cause, ledger)

    def close(self, turn: Turn) -> None:
        """Nobody is reading any more, so whatever still runs is aborted."""
        ledger = self._turns[turn]
        if turn.aborted is not None and not turn.choices and turn.refusal is None:
            metrics.endings.labels(turn.aborted).inc()
            _report(turn, turn.aborted, ledger)
        self.abort(turn, Cause.ERROR)
        if ledger.deadline:
            ledger.deadline.cancel()
        turn.done.set()
        del self._turns[turn]
        if not self._turns:
            self._idle.set()

    async def drain(self, seconds: float) -> None:
        """Take no new turn, give the live ones `seconds` to finish, and cut the rest."""
        self.draining = True
        logger.info("Draining %d live requests for up to %g s.", len(self), seconds)
        await self._until_idle(seconds)
        for turn in self:
            self.abort(turn, Cause.SHUTDOWN)
        await self._until_idle(_LAST_WORDS)

    async def _until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)


def _report(turn: Turn, cause: Cause, ledger: _Ledger) -> None:
    if cause in ledger.reported:
        return
    ledger.reported.add(cause)
    metrics.aborts.labels(cause).inc()
    cut = [choice for choice in turn.choices if choice.ending and choice.ending.cause is cause]
    logger.info(
        "Aborted request %.200r: cause=%s prompt_tokens=%d generated_tokens=%d",
        turn.id or turn.request_id,  # Quoted, because the caller may pick it.
        cause,
        sum(len(choice.prompt) for choice in cut),
        sum(len(choice.reply.tokens) for choice in cut),
    )
