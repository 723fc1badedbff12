"""What every store does around a call: queueing it, timing it, and telling a slow server from a dead store.

A server with a thousand streams can take a second for one iteration of its event loop, and a call may wait
behind a thousand others for a connection. Neither delay is the store's fault, so neither counts towards the
timeout:

- A call's timeout starts when the call leaves the queue for a connection.
- Time is counted in short ticks. A tick takes at least one iteration of the loop, so the count slows down
  when the loop lags.
- While the store is answering other calls, a slow call gets up to `_MOST_TIMEOUTS` times the timeout.

When a call does time out, the calls that were queued behind it fail at once, unless the store has answered
since.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeVar

from turnstile import metrics
from turnstile.errors import Forbidden, StoreFull, Unavailable, Unsettled
from turnstile.sessions.stores.base import Health

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

SPARE_CONNECTIONS = 4
"""How many a pool needs beyond the guard's `connections`, for the calls that do not queue."""

_TICK = 0.02
_MOST_TIMEOUTS = 3
_TRIES = 3
_LOG_FULL_EVERY = 60.0

_urgent = ContextVar("turnstile_urgent", default=False)


class Fault(Enum):
    """What a driver's error means for the call that met it."""

    FULL = auto()
    """The store refused a write because it has no room."""
    FORBIDDEN = auto()
    """The store refused the call because its user lacks a permission."""
    REFUSED = auto()
    """The store answered with some other error, and changed nothing."""
    STALE = auto()
    """Nothing was changed, and a new connection may work at once: this one led to a former primary, say."""
    BROKEN = auto()
    """The connection failed."""


@dataclass(slots=True)
class Attempt:
    """One attempt at a call to the store."""

    sent: bool = False
    """A write sets this just before it is sent. If it fails after that, it may still have been applied."""


@contextmanager
def ahead_of_the_queue() -> Iterator[None]:
    """Let the calls in this block skip the queue. For the few that cannot wait, such as lease renewals."""
    token = _urgent.set(True)
    try:
        yield
    finally:
        _urgent.reset(token)


class Guard:
    def __init__(
        self,
        location: str,
        connections: int,
        timeout: float | None,
        fault_of: Callable[[Exception], Fault | None],
    ) -> None:
        """`fault_of` classifies the driver's errors, and returns None for one that is a bug of ours.

        If `timeout` is None, the driver must time its own calls.
        """
        self._location = location
        self._connections = asyncio.Semaphore(connections)
        self._timeout = timeout
        self._fault_of = fault_of
        self._health = Health(location)
        self._answered_at = self._timed_out_at = self._logged_full_at = -math.inf

    async def run(self, operation: Literal["read", "write"], work: Callable[[Attempt], Awaitable[_T]]) -> _T:
        """Run `work`, and retry it where that is safe and may help. A store's error becomes `Unavailable`."""
        asked = time.monotonic()
        with metrics.store_latency.labels(operation).time():
            async with nullcontext() if _urgent.get() else self._connections:
                if self._timed_out_at > max(asked, self._answered_at):
                    raise self._health.failed(TimeoutError())
                return await self._try(work, _TRIES)

    async def _try(self, work: Callable[[Attempt], Awaitable[_T]], tries: int) -> _T:
        attempt = Attempt()
        try:
            async with self._time_limit():
                result = await work(attempt)
        except TimeoutError as error:
            self._timed_out_at = time.monotonic()
            raise self._failed(error, attempt.sent) from error
        except Exception as error:
            fault = self._fault_of(error)
            if fault is None:
                raise
            if fault is Fault.FULL:
                raise self._full(error) from error
            if fault is Fault.FORBIDDEN:
                raise Forbidden(str(self._health.failed(error))) from error
            in_doubt = fault is Fault.BROKEN and attempt.sent
            if fault is Fault.REFUSED or in_doubt or tries == 1:
                raise self._failed(error, in_doubt) from error
            return await self._try(work, tries - 1)
        self._answered_at = time.monotonic()
        self._health.worked()
        return result

    @asynccontextmanager
    async def _time_limit(self) -> AsyncIterator[None]:
        """Raise `TimeoutError` in the block once its time is up, as the module's header counts time.

        The time is extended if the store answered any call during the second half of it.
        """
        if self._timeout is None:
            yield
            return
        loop, ticks = asyncio.get_running_loop(), math.ceil(self._timeout / _TICK)
        timer: asyncio.TimerHandle

        def tick(count: int, half_way: float) -> None:
            nonlocal timer
            if count % ticks == 0 and (self._answered_at < half_way or count == _MOST_TIMEOUTS * ticks):
                timeout.reschedule(0)
            else:
                half_way = time.monotonic() if count % ticks == ticks // 2 else half_way
                timer = loop.call_later(_TICK, tick, count + 1, half_way)

        timer = loop.call_later(_TICK, tick, 1, time.monotonic())
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        finally:
            timer.cancel()

    def _failed(self, error: Exception, in_doubt: bool) -> Unavailable:
        unavailable = self._health.failed(error)
        return Unsettled() if in_doubt else unavailable

    def _full(self, error: Exception) -> StoreFull:
        metrics.store_errors.inc()
        if time.monotonic() - self._logged_full_at > _LOG_FULL_EVERY:
            self._logged_full_at = time.monotonic()
            logger.error("The store at %s is full: %s", self._location, error)
        return StoreFull()
