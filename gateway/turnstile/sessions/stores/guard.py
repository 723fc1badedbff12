"""What every store does around a call: queueing it, timing it, and telling a slow server from a dead store.

A server with a thousand streams can take a second to go once around its event loop, and a call may wait
behind a thousand others for a connection. Neither is the store's fault, so neither counts against it:

- A call's time begins when it has a connection.
- Time is counted in ticks, each of which takes at least one turn of the loop.
- While the store answers other calls, a slow one is given a few times as long.

When the store does fall silent, the calls that are waiting for a connection fail at once.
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

T = TypeVar("T")

SPARE_CONNECTIONS = 4
"""How many a pool needs beyond the guard's `connections`, for the calls that do not queue."""

_TICK = 0.02
_MOST_TIMEOUTS = 3
_TRIES = 3
_LOG_FULL_EVERY = 60.0

_urgent = ContextVar("turnstile_urgent", default=False)


class Fault(Enum):
    FULL = auto()
    """The store refused a write for want of room."""
    FORBIDDEN = auto()
    """The same, for want of a right."""
    REFUSED = auto()
    """The store answered with some other error, and changed nothing."""
    STALE = auto()
    """The same, but another try may work at once: the connection led to a former primary, for instance."""
    BROKEN = auto()
    """The connection failed."""


@dataclass(slots=True)
class Call:
    sent: bool = False
    """A write sets this once it has its connection. From then on it may be made and not answered."""


@contextmanager
def ahead_of_the_queue() -> Iterator[None]:
    """For the few calls of a process that may not wait behind its requests, such as renewing its leases."""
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
        """`fault_of` reads the driver's errors: None for a bug. With no `timeout`, the driver keeps time."""
        self._location = location
        self._connections = asyncio.Semaphore(connections)
        self._timeout = timeout
        self._fault_of = fault_of
        self._health = Health(location)
        self._answered = self._silent = self._logged_full = -math.inf

    async def run(self, operation: Literal["read", "write"], work: Callable[[Call], Awaitable[T]]) -> T:
        """Raises only `Unavailable` and its kinds. `work` is tried again where that is safe and may help."""
        asked = time.monotonic()
        with metrics.store_latency.labels(operation).time():
            async with nullcontext() if _urgent.get() else self._connections:
                if self._silent > max(asked, self._answered):
                    raise self._health.failed(TimeoutError())
                return await self._try(work, _TRIES)

    async def _try(self, work: Callable[[Call], Awaitable[T]], tries: int) -> T:
        call = Call()
        try:
            async with self._patience():
                result = await work(call)
        except TimeoutError as error:
            self._silent = time.monotonic()
            raise self._failed(error, call.sent) from error
        except Exception as error:
            fault = self._fault_of(error)
            if fault is None:
                raise
            if fault is Fault.FULL:
                raise self._full(error) from error
            if fault is Fault.FORBIDDEN:
                raise Forbidden(str(self._health.failed(error))) from error
            in_doubt = fault is Fault.BROKEN and call.sent
            if fault is Fault.REFUSED or in_doubt or tries == 1:
                raise self._failed(error, in_doubt) from error
            return await self._try(work, tries - 1)
        self._answered = time.monotonic()
        self._health.worked()
        return result

    @asynccontextmanager
    async def _patience(self) -> AsyncIterator[None]:
        if self._timeout is None:
            yield
            return
        loop, ticks = asyncio.get_running_loop(), math.ceil(self._timeout / _TICK)
        timer: asyncio.TimerHandle

        def tick(count: int, half_way: float) -> None:
            nonlocal timer
            if count % ticks == 0 and (self._answered < half_way or count == _MOST_TIMEOUTS * ticks):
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
        if time.monotonic() - self._logged_full > _LOG_FULL_EVERY:
            self._logged_full = time.monotonic()
            logger.error("The store at %s is full: %s", self._location, error)
        return StoreFull()
