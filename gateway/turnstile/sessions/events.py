"""The events of a background response, from which any replica can resume its stream or show its output.

They are stored in batches, as `events:N` in the response's own folder, so they expire and are deleted with
it. A batch is a JSON array of events, compressed with zlib. `following` reads them back.

No stream waits for the store. Its events gather in memory, and a few times a second one task writes the
events of all the process's streams together. So the stored log runs a little behind its stream, and its last
batch is written after the commit. That batch is never written if the process dies first, or if the store
stays down or full.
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

_LOGS_PER_WRITE = 64
"""Keeps each write short, so that a turn's commit never queues behind a long one."""

Event = dict[str, Any]


def batch_name(number: int) -> str:
    return f"events:{number}"


def events_in(batch: bytes) -> list[Event]:
    events: list[Event] = decode(zlib.decompress(batch))
    return events


class EventLog:
    """One response's events on their way to the store. `add` them, and always `close`."""

    def __init__(self, folder: str, link: bytes) -> None:
        """Events are written only while `folder` still holds `link`, so a deleted response stays deleted."""
        self.folder = folder
        self.link = link
        self.closed_at = math.inf
        self._events: list[str] = []
        self._batches = 0
        self._batch: bytes | None = None

    def add(self, event: str) -> None:
        """Add an event, which is already encoded as JSON."""
        if self.closed_at == math.inf:
            self._events.append(event)

    def close(self) -> None:
        self.closed_at = min(self.closed_at, asyncio.get_running_loop().time())

    @property
    def is_due(self) -> bool:
        return bool(self._batch or self._events)

    def change(self) -> Change:
        """The change that stores the next batch. It is the same batch until `written` is called.

        A write that failed may still have been applied, and a reader may have seen it. So a retry must not
        add events to the batch.
        """
        if self._batch is None:
            # Delta events repeat almost all of their JSON, so they compress very well.
            self._batch, self._events = zlib.compress(f"[{','.join(self._events)}]".encode(), 1), []
        return Change(self.folder, put={batch_name(self._batches): self._batch})

    def written(self) -> None:
        self._batch, self._batches = None, self._batches + 1

    def drop(self) -> None:
        self._batch, self._events = None, []
        self.close()


class EventWriter:
    """Writes the event logs of one process, in a task that runs only while there is a log to write."""

    def __init__(self, store: Store, commit_time: float) -> None:
        self._store = store
        self._commit_time = commit_time
        self._logs: dict[str, EventLog] = {}
        """By the folder of each log's response."""
        self._task: asyncio.Task[None] | None = None

    def open(self, folder: str, link: bytes) -> EventLog:
        if replaced := self._logs.get(folder):  # A caller has used the response's id again.
            replaced.drop()
        self._logs[folder] = log = EventLog(folder, link)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run(), context=Context())
        return log

    async def close(self) -> None:
        """Stop the task, and try once more to write the events that are left."""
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
            for start in range(0, len(logs), _LOGS_PER_WRITE):
                await self._write(logs[start : start + _LOGS_PER_WRITE])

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
