"""Telling an engine that hangs from one that its operator has paused, put to sleep or kept busy.

A probe never waits for an engine. It only reads the state that is kept here, which has two sources: the
watchdog's pings, and the admin calls, which all pass through `EngineHealth.call` on their way to an engine.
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
from turnstile_vllm.admin_calls import AdminCalls, Blocking, Mode
from turnstile_vllm.ranks import Ranks

# Both tables are keyed by the name of the engine's method. A weight update is a `collective_rpc`.
_BLOCKING = {
    "collective_rpc": Blocking.WORKER,
    "sleep": Blocking.WORKER,
    "release_kv_cache_memory": Blocking.WORKER,
    "wake_up": Blocking.WORKER,
    "checkpoint_prepare": Blocking.WORKER,
    "checkpoint_restore": Blocking.WORKER,
    "compute_weight_checksums": Blocking.CHORE,
    "save_sharded_state": Blocking.CHORE,
    "reset_prefix_cache": Blocking.CHORE,
    "profile": Blocking.CHORE,
    "add_lora": Blocking.CHORE,
    "remove_lora": Blocking.CHORE,
    "pin_lora": Blocking.CHORE,
}
_MODES = {
    "pause_generation": Mode.PAUSE,
    "pause_scheduler": Mode.PAUSE,
    "sleep": Mode.SLEEP,
    "release_kv_cache_memory": Mode.SLEEP,
    "resume_scheduler": Mode.RUN,
    "wake_up": Mode.RUN,
    "checkpoint_restore": Mode.RUN,
}
_SUSPENDING = (Mode.PAUSE, Mode.SLEEP)

_BRIEF_SECONDS = 1.0
"""The server stays ready while a worker call has delayed a ping for no longer than this."""

_PROBES = ("/live", "/ready")


class EngineHealth:
    def __init__(self, llm: AsyncLLM, stuck_time: float) -> None:
        assert isinstance(llm.engine_core, AsyncMPClient)
        self._llm = llm
        self._stuck_time = stuck_time
        self._ranks = Ranks(llm)
        self._calls = AdminCalls(llm.engine_core.client_index, llm.engine_core.client_count)
        self._watchdog = Watchdog(self._ping, lambda: True, stuck_time, self._is_excused)
        self._tasks = Tasks()
        self._pinged_at = 0.0
        self._found_paused = False
        """Whether the last answered ping, sent at `_pinged_at`, found an engine paused or asleep."""

    def watch(self) -> None:
        self._tasks.spawn(keep_running(self._watchdog.run))

    async def close(self) -> None:
        await self._tasks.close()

    # What the probes read

    def trouble(self) -> str | None:
        # The engine was scaled away on purpose, so the server must not be restarted.
        if get_elastic_ep_rank_retired():
            return None
        return "dead" if self._llm.errored else "stuck" if self._watchdog.stuck else None

    def suspension(self) -> str | None:
        calls, silence = self._calls, self._watchdog.silence
        if get_scaling_elastic_ep() or get_elastic_ep_rank_retired():
            return "scaling"
        if self._pinged_at > calls.last_set(*Mode):
            paused = self._found_paused
        else:
            paused = calls.last_set(*_SUSPENDING) > calls.last_set(Mode.RUN)
        in_worker_call = silence > _BRIEF_SECONDS and calls.is_running(Blocking.WORKER)
        blocked = in_worker_call or silence > self._stuck_time
        if not (paused or blocked):
            return None
        if calls.is_running(Blocking.SCALING):
            return "scaling"
        return "sleeping" if self._is_asleep() else "paused"

    def _is_asleep(self) -> bool:
        """We go by the admin calls, because the engine answers a ping alike when it is paused and asleep."""
        return self._calls.last_set(Mode.SLEEP) > self._calls.last_set(Mode.RUN)

    async def _ping(self) -> None:
        began = time.monotonic()
        self._found_paused, self._pinged_at = await self._ranks.ping(), began

    def _is_excused(self) -> bool:
        """Whether an engine has a known reason not to answer a ping."""
        parallel = self._llm.vllm_config.parallel_config
        # With either feature, an engine may block until the orchestrator has dealt with its peers.
        awaits_peers = parallel.enable_elastic_ep or parallel.enable_fault_tolerance
        return (
            self._calls.is_running(*Blocking)
            or get_scaling_elastic_ep()
            or (awaits_peers and not self._llm.output_processor.has_unfinished_requests())
        )

    # The hooks

    async def call(self, call: Callable[..., Awaitable[Any]], method: str, *args: Any, engine: bytes) -> Any:
        if method not in _BLOCKING and method not in _MODES:
            return await call(method, *args, engine=engine)
        # The engine carries on with an admin call even if its caller has left, so we must keep following it.
        return await asyncio.shield(self._follow(call, method, args, engine))

    async def _follow(
        self, call: Callable[..., Awaitable[Any]], method: str, args: tuple[Any, ...], engine: bytes
    ) -> Any:
        # The engine may have hung before this call came, so the call excuses nothing until the engine has
        # begun it. An engine handles its messages in order, so we send a ping just before the call. The
        # answer to the ping shows that the call has begun.
        reached = asyncio.ensure_future(call("is_sleeping", engine=engine))
        answer = asyncio.ensure_future(call(method, *args, engine=engine))
        await asyncio.gather(reached, return_exceptions=True)
        mode = _MODES.get(method)
        if mode in _SUSPENDING:
            self._calls.record(mode)
        kind = _BLOCKING.get(method)
        try:
            with nullcontext() if kind is None else self._calls.running(kind):
                result = await answer
        except Exception:
            if mode in _SUSPENDING and not await call("is_sleeping", engine=engine):
                self._calls.record(Mode.RUN)  # The engine has refused, and goes on serving.
            raise
        # The engine may still be asleep: a wake-up can be partial, and resuming does not bring back the
        # weights.
        if mode is Mode.RUN and self._is_asleep() and await call("is_sleeping", engine=engine):
            mode = Mode.SLEEP
        if mode is not None:
            self._calls.record(mode)
        return result

    async def scale(self, scale: Callable[..., Awaitable[None]], *args: Any, **kwargs: Any) -> None:
        with self._calls.running(Blocking.SCALING):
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
