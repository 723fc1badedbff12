"""Waking a stream's task more cheaply, which happens once for every token."""

import asyncio
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.output_processor import RequestOutputCollector

from turnstile_vllm import hooks
from turnstile_vllm.hooks import Hook
from turnstile_vllm.speedups import Serving


class Signal:
    """A cheaper `asyncio.Event` for one waiter. It keeps no flag, so the waiter must know when to wait."""

    __slots__ = ("_loop", "_waiter")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def set(self) -> None:
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def clear(self) -> None:
        pass


class Waking:
    def collect(self, init: Callable[..., None], collector: Any, *args: Any, **kwargs: Any) -> None:
        init(collector, *args, **kwargs)
        if type(collector) is RequestOutputCollector:
            collector.ready = Signal()  # type: ignore[assignment]


HOOKS = (
    Hook(
        "vllm.v1.engine.output_processor:RequestOutputCollector.__init__",
        "",
        Waking.collect,
        "For each token, an `asyncio.Event` makes a coroutine, uses a queue and looks up the running loop.",
    ),
)


def apply(serving: Serving) -> None:
    hooks.install(Waking(), table=HOOKS)
