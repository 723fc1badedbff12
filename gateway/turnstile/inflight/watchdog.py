"""Noticing an engine that makes no progress."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

_LONGEST_EXCUSE_SECONDS = 3600.0
"""After this long, silence is no longer excused. Only time tells a hung weight update from a slow one."""


class Watchdog:
    """Pings an engine while `busy` returns True. It is `stuck` if a ping takes over `patience` seconds.

    An engine answers a ping between two of its steps. Watching for tokens instead would mistake a long
    prefill, or a pause, for a hang.

    `excused` returns True while the engine is known to be doing something that keeps it from answering, such
    as a weight update. The `patience` is counted from the end of that.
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
        with suppress(Exception):  # A dead engine is noticed elsewhere.
            await self._ping()
