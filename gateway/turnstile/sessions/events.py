"""The events of a background response, from which any replica can resume its stream or show its output.

They are kept in batches in the response's own folder, so they expire and are deleted with it.

No stream waits for the store. Its events gather in memory, and one task writes those of all a process's
streams together, a few times a second. So a log runs a little behind its stream, and its last batch
follows the commit. That batch never comes if the process dies first, or the store stays down or full.
"""

import asyncio
import logging
import math
import zlib
from contextlib import suppress
from contextvars import Context
from typing import Any

from turnstile.errors import Unavailable
from turnstile.sessions.codec import decode
from turnstile.sessions.stores import Change, Store

logger = logging.getLogger(__name__)

PERIOD = 0.2
"""The seconds between two batches."""

_LOGS_A_WRITE = 64
"""So that a turn's commit never queues behind a long write."""

Event = dict[str, Any]


def batch_name(number: int) -> str:
    return f"events:{number}"


def events_in(batch: bytes) -> list[Event]:
    events: list[Event] = decode(zlib.decompress(batch))
    return events


class EventLog:
    """One response's events on their way to the store. `add` them, and always `close`."""

    def __init__(self, folder: str, link: bytes) -> None:
        """Nothing is written unless the folder still holds `link`, so a deleted response stays deleted."""
        self.folder = folder
        self.link = link
        self.closed_at = math.inf
        self._events: list[str] = []
        self._batches = 0
        self._batch: bytes | None = None

    def add(self, event: str) -> None:
        """The event is JSON."""
        if self.closed_at == math.inf:
            self._events.append(event)

    def close(self) -> None:
        self.closed_at = min(self.closed_at, asyncio.get_running_loop().time())

    @property
    def is_due(self) -> bool:
        return bool(self._batch or self._events)

    def change(self) -> Change:
        """A write that failed may have landed and been read, so its batch is sent again as it was."""
        if self._batch is None:
            # Deltas are nearly all envelope, so they shrink a great deal.
            self._batch, self._events = zlib.compress(f"[{','.join(self._events)}]".encode(), 1), []
        return Change(self.folder, put={batch_name(self._batches): self._batch})

    def written(self) -> None:
        self._batch, self._batches = None, self._batches + 1

    def drop(self) -> None:
        self._batch, self._events = None, []
        self.close()


class EventWriter:
    """Writes the logs of one process. Its task exists while there are any."""

    def __init__(self, store: Store, commit_time: float) -> None:
        self._store = store
        self._commit_time = commit_time
        self._logs: dict[str, EventLog] = {}
        """By their folders."""
        self._task: asyncio.Task[None] | None = None

    def open(self, folder: str, link: bytes) -> EventLog:
        if replaced := self._logs.get(folder):  # A caller has used the response's id again.
            replaced.drop()
        self._logs[folder] = log = EventLog(folder, link)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run(), context=Context())
        return log

    async def close(self) -> None:
        """Tries once more to write what is left."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
            await self._flush()

    async def _run(self) -> None:
        while self._logs:
            await asyncio.sleep(PERIOD)
            began = asyncio.get_running_loop().time()
            try:
                await self._flush()
            except Exception:
                logger.exception("The events of background responses could not be written.")
            self._logs = {
                folder: log
                for folder, log in self._logs.items()
                if began <= log.closed_at + (self._commit_time if log.is_due else 0)
            }

    async def _flush(self) -> None:
        logs = [log for log in self._logs.values() if log.is_due]
        with suppress(Unavailable):
            for start in range(0, len(logs), _LOGS_A_WRITE):
                await self._write(logs[start : start + _LOGS_A_WRITE])

    async def _write(self, logs: list[EventLog]) -> None:
        while logs := [log for log in logs if log.is_due]:
            links = {(log.folder, "link"): log.link for log in logs}
            if await self._store.write([log.change() for log in logs], links):
                for log in logs:
                    log.written()
                return
            for log, link in zip(logs, await self._store.read(list(links)), strict=True):
                if link != log.link:
                    log.drop()
