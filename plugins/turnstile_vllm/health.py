"""Telling an engine that hangs from one that its operator has paused, put to sleep or kept busy.

A probe only reads what is known here, and never waits for an engine. Two things keep that current: the
watchdog's pings, and the operator's orders, which all pass through `call` on their way to an engine.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from starlette._utils import get_route_path
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.serve.elastic_ep.middleware import (
    ScalingMiddleware,
    get_elastic_ep_rank_retired,
    get_scaling_elastic_ep,
)
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient

from turnstile.inflight.watchdog import Watchdog
from turnstile.tasks import Tasks, keep_running
from turnstile_vllm.orders import Call, Order, Orders
from turnstile_vllm.ranks import Ranks

# Both tables go by the name of the engine's method. A weight update is a `collective_rpc`.
_CALLS = {
    "collective_rpc": Call.WORKER,
    "sleep": Call.WORKER,
    "release_kv_cache_memory": Call.WORKER,
    "wake_up": Call.WORKER,
    "checkpoint_prepare": Call.WORKER,
    "checkpoint_restore": Call.WORKER,
    "compute_weight_checksums": Call.CHORE,
    "save_sharded_state": Call.CHORE,
    "reset_prefix_cache": Call.CHORE,
    "profile": Call.CHORE,
    "add_lora": Call.CHORE,
    "remove_lora": Call.CHORE,
    "pin_lora": Call.CHORE,
}
_ORDERS = {
    "pause_generation": Order.PAUSE,
    "pause_scheduler": Order.PAUSE,
    "sleep": Order.SLEEP,
    "release_kv_cache_memory": Order.SLEEP,
    "resume_scheduler": Order.RUN,
    "wake_up": Order.RUN,
    "checkpoint_restore": Order.RUN,
}
_SUSPENDING = (Order.PAUSE, Order.SLEEP)

_BRIEF_SECONDS = 1.0
"""A worker call that keeps a ping waiting for no longer than this takes no server out of service."""

_PROBES = ("/live", "/ready")


class Health:
    def __init__(self, llm: AsyncLLM, stuck_time: float) -> None:
        assert isinstance(llm.engine_core, AsyncMPClient)
        self._llm = llm
        self._stuck_time = stuck_time
        self._ranks = Ranks(llm)
        self._orders = Orders(llm.engine_core.client_index, llm.engine_core.client_count)
        self._watchdog = Watchdog(self._ping, lambda: True, stuck_time, self._is_excused)
        self._tasks = Tasks()
        self._pinged_at = 0.0
        self._found_paused = False
        """What the last ping that was answered, and was sent at `_pinged_at`, found. Asleep is paused too."""

    def watch(self) -> None:
        self._tasks.spawn(keep_running(self._watchdog.run))

    async def close(self) -> None:
        await self._tasks.close()

    # What the probes read

    def trouble(self) -> str | None:
        if get_elastic_ep_rank_retired():  # Its engine has left on purpose, and a restart would be wrong.
            return None
        return "dead" if self._llm.errored else "stuck" if self._watchdog.stuck else None

    def suspension(self) -> str | None:
        orders, silence = self._orders, self._watchdog.silence
        if get_scaling_elastic_ep() or get_elastic_ep_rank_retired():
            return "scaling"
        if self._pinged_at > orders.last_given(*Order):
            paused = self._found_paused
        else:
            paused = orders.last_given(*_SUSPENDING) > orders.last_given(Order.RUN)
        blocked = silence > self._stuck_time or (silence > _BRIEF_SECONDS and orders.is_running(Call.WORKER))
        if not (paused or blocked):
            return None
        return "scaling" if orders.is_running(Call.SCALING) else "sleeping" if self._sleeps() else "paused"

    def _sleeps(self) -> bool:
        """The engine itself gives one answer for a pause and for a sleep."""
        return self._orders.last_given(Order.SLEEP) > self._orders.last_given(Order.RUN)

    async def _ping(self) -> None:
        began = time.monotonic()
        self._found_paused, self._pinged_at = await self._ranks.ping(), began

    def _is_excused(self) -> bool:
        parallel = self._llm.vllm_config.parallel_config
        # Such an engine may stand still until its orchestrator has dealt with its peers.
        awaits_peers = parallel.enable_elastic_ep or parallel.enable_fault_tolerance
        return (
            self._orders.is_running(*Call)
            or get_scaling_elastic_ep()
            or (awaits_peers and not self._llm.output_processor.has_unfinished_requests())
        )

    # The hooks

    async def call(self, call: Callable[..., Awaitable[Any]], method: str, *args: Any, engine: bytes) -> Any:
        if method not in _CALLS and method not in _ORDERS:
            return await call(method, *args, engine=engine)
        # The engine goes on with an order whose caller has left.
        return await asyncio.shield(self._follow(call, method, args, engine))

    async def _follow(
        self, call: Callable[..., Awaitable[Any]], method: str, args: tuple[Any, ...], engine: bytes
    ) -> Any:
        # An engine takes its messages in order, so it begins on the order as it answers the ping. Until then
        # the order excuses nothing: the engine may have hung before it came.
        reached = asyncio.ensure_future(call("is_sleeping", engine=engine))
        answer = asyncio.ensure_future(call(method, *args, engine=engine))
        await asyncio.gather(reached, return_exceptions=True)
        order = _ORDERS.get(method)
        if order in _SUSPENDING:
            self._orders.note(order)
        kind = _CALLS.get(method)
        try:
            with nullcontext() if kind is None else self._orders.running(kind):
                result = await answer
        except Exception:
            if order in _SUSPENDING and not await call("is_sleeping", engine=engine):
                self._orders.note(Order.RUN)  # The engine has refused, and goes on serving.
            raise
        # A wake-up may be partial, and resuming does not bring back the weights of an engine that sleeps.
        if order is Order.RUN and self._sleeps() and await call("is_sleeping", engine=engine):
            order = Order.SLEEP
        if order is not None:
            self._orders.note(order)
        return result

    async def scale(self, scale: Callable[..., Awaitable[None]], *args: Any, **kwargs: Any) -> None:
        with self._orders.running(Call.SCALING):
            await scale(*args, **kwargs)

    def pass_probes(
        self,
        call: Callable[..., Awaitable[None]],
        middleware: ScalingMiddleware,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> Awaitable[None]:
        if scope["type"] == "http" and get_route_path(scope) in _PROBES:
            return middleware.app(scope, receive, send)
        return call(middleware, scope, receive, send)
