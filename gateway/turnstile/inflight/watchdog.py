"""Noticing an engine that has work and makes no progress."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn


class Watchdog:
    """Pings a busy engine, which answers between steps.

    Waiting for tokens instead would mistake a long prefill, or a pause, for a hang.
    """

    def __init__(
        self, ping: Callable[[], Awaitable[object]], busy: Callable[[], bool], patience: float
    ) -> None:
        self._ping = ping
        self._busy = busy
        self._patience = patience
        self._asked: float | None = None

    @property
    def stuck(self) -> bool:
        return self._asked is not None and time.monotonic() - self._asked > self._patience

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(min(1, self._patience / 4))
            if self._busy():
                self._asked = time.monotonic()
                with suppress(Exception):  # An engine that is dead reports that itself.
                    await self._ping()
                self._asked = None
