"""The state of the admin calls, shared among the API processes of one server.

An admin call reaches one API process, and a probe may reach another. The second process cannot ask the
engine, because the call may be blocking the engine's loop. So the processes share a table of numbers in
memory. Each process writes only its own row, which has a column for each member of `Blocking` and `Mode`.
"""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path


class Blocking(IntEnum):
    """The kinds of admin call that block an engine's loop. Each one's column counts the calls in progress."""

    WORKER = 0
    """A weight update, a sleep or the like, for which the server is taken out of service."""
    CHORE = 1
    """Work that requests are expected to wait for, such as loading an adapter."""
    SCALING = 2


class Mode(IntEnum):
    """The modes that an admin call can put an engine in.

    Each one's column holds the time at which it was last set, on the monotonic clock, which the processes
    share.
    """

    RUN = 3
    PAUSE = 4
    SLEEP = 5


_COLUMNS = len(Blocking) + len(Mode)
_DOUBLE = 8


class AdminCalls:
    def __init__(self, index: int, count: int) -> None:
        """This is API process `index` of `count`."""
        self._cells = memoryview(_memory(count)).cast("d")
        self._row = index * _COLUMNS
        for column in range(_COLUMNS):  # An earlier server may have left the file behind.
            self._cells[self._row + column] = 0.0

    def record(self, mode: Mode) -> None:
        self._cells[self._row + mode] = time.monotonic()

    def last_set(self, *modes: Mode) -> float:
        """When any process last set one of `modes`. 0 if none ever has."""
        return max(max(self._cells[mode::_COLUMNS]) for mode in modes)

    @contextmanager
    def running(self, kind: Blocking) -> Iterator[None]:
        self._cells[self._row + kind] += 1
        try:
            yield
        finally:
            self._cells[self._row + kind] -= 1

    def is_running(self, *kinds: Blocking) -> bool:
        return any(any(self._cells[kind::_COLUMNS]) for kind in kinds)


def _memory(processes: int) -> mmap.mmap:
    size = processes * _COLUMNS * _DOUBLE
    # `vllm serve` gives its API processes this folder for their metrics. A program that embeds vLLM may not.
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    if processes == 1 or not folder:
        return mmap.mmap(-1, size)
    # Several servers may share a folder that the operator chose, so the name has the parent's pid.
    path = Path(folder) / f"turnstile-{os.getppid()}.admin-calls"
    with path.open("a+b") as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)
