"""The turns that this process is serving."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress

from turnstile.inflight.engine import Choice, Engine, NoEngine
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause, Ending

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 2.0
"""How long a shutdown waits for the replies that it has cut to reach their clients."""


class Inflight:
    def __init__(self, engine: Engine | None = None) -> None:
        self.draining = False
        self.cut: Callable[[Turn, Cause], None] = self._end_choices
        """Ends an aborted turn's admitted choices. A program with an engine of its own may replace it."""
        self._engine = engine or NoEngine()
        self._turns: dict[Turn, None] = {}
        self._idle = asyncio.Event()
        self._idle.set()

    def __iter__(self) -> Iterator[Turn]:
        return iter(list(self._turns))

    def __len__(self) -> int:
        return len(self._turns)

    def named(self, owner: str, name: str) -> list[Turn]:
        """The owner's turns whose reply id or `X-Request-Id` is `name`. Retries can make them several."""
        return [
            turn
            for turn in self
            if turn.owner == owner and turn.cancellable and name in (turn.id, turn.request_id)
        ]

    def open(self, turn: Turn) -> None:
        turn.open(lambda turn, cause: self.cut(turn, cause))  # `cut` may be replaced while the turn runs.
        self._turns[turn] = None
        self._idle.clear()

    def _end_choices(self, turn: Turn, cause: Cause) -> None:
        if choices := [choice for choice in turn.unfinished if choice.admitted]:
            for choice in choices:
                turn.finish(choice, Ending(cause))
            self._engine.abort(choices, cause)

    def close(self, turn: Turn) -> None:
        del self._turns[turn]
        if not self._turns:
            self._idle.set()
        turn.close()

    async def drain(self, seconds: float, commit_time: float = 0) -> None:
        """Take no new turn, give the live ones `seconds` to finish, and cut the rest.

        If any turn is then still being stored, wait up to `commit_time` more.
        """
        self.draining = True
        logger.info("Draining %d live requests for up to %g s.", len(self), seconds)
        await self._until_idle(seconds)
        for turn in self:
            turn.abort(Cause.SHUTDOWN)
        await self._until_idle(_FLUSH_SECONDS)
        if any(turn.is_being_stored for turn in self):
            await self._until_idle(commit_time)

    async def _until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)

    # These have become methods of `Turn`. They stay here because they were released.

    def abort(self, turn: Turn, cause: Cause) -> None:
        turn.abort(cause)

    def ended(self, turn: Turn, choice: Choice, ending: Ending) -> None:
        turn.finish(choice, ending)
