"""Noticing an engine that makes no progress."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

_LONGEST_EXCUSE_SECONDS = 3600.0
"""A weight update can hang too, and only its length tells it from a slow one."""


class Watchdog:
    """Pings an engine, which answers between steps, whenever `busy` says so.

    Waiting for tokens instead would mistake a long prefill, or a pause, for a hang. While the engine is
    `excused`, it is known to be doing something that keeps it from answering, and `patience` starts afresh.
    """

    def __init__(
        self,
        ping: Callable[[], Awaitable[object]],
        busy: Callable[[], bool],
        patience: float,
        excused: Callable[[], bool] = lambda: False,
    ) -> None:
        self._ping = ping
        self._busy = busy
        self._patience = patience
        self._excused = excused
        self._asked: float | None = None
        self._last_excused = -math.inf

    @property
    def silence(self) -> float:
        """For how many seconds a ping has gone unanswered."""
        return 0 if self._asked is None else time.monotonic() - self._asked

    @property
    def stuck(self) -> bool:
        return min(self.silence, time.monotonic() - self._last_excused) > self._patience

    async def run(self) -> NoReturn:
        period = min(1, self._patience / 4)
        while True:
            await asyncio.sleep(period)
            if self._busy():
                self._asked = time.monotonic()
                answer = asyncio.create_task(self._ask())
                try:
                    while not answer.done():
                        await asyncio.wait([answer], timeout=period)
                        if self.silence < _LONGEST_EXCUSE_SECONDS and self._excused():
                            self._last_excused = time.monotonic()
                finally:
                    answer.cancel()
                    self._asked = None

    async def _ask(self) -> None:
        with suppress(Exception):  # An engine that is dead reports that itself.
            await self._ping()
