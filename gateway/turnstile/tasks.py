"""Background tasks whose failures are logged. With asyncio alone, they could fail unnoticed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0


class Tasks:
    """Owns background tasks. Logs any that raises, and `close` cancels those that still run."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A task failed: %r", task.get_coro(), exc_info=error)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


async def keep_running(loop: Callable[[], Awaitable[None]]) -> NoReturn:
    """Run an endless loop that the server depends on. Whenever it raises, log the error and restart it."""
    while True:
        try:
            await loop()
        except Exception:
            logger.exception(
                "The task %s failed, and will be restarted.", getattr(loop, "func", loop).__qualname__
            )
        await asyncio.sleep(_RESTART_SECONDS)
