"""The server's end: draining on SIGTERM, and failing when the engine dies."""

import asyncio
import threading
from collections.abc import Callable

from starlette.datastructures import State
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from turnstile.gateway import Gateway
from turnstile.settings import Settings
from turnstile_vllm.command import ENGINE_DIED, SHUTDOWN_MARGIN
from turnstile_vllm.health import EngineHealth


class Lifecycle:
    def __init__(self, engine: AsyncLLM, gateway: Gateway, health: EngineHealth, state: State) -> None:
        self._engine = engine
        self._gateway = gateway
        self._health = health
        self._state = state
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self._stopping = False

    def listen(self) -> None:
        """Listen for the signal by which the parent process says that the engine has died."""
        self._loop.add_signal_handler(ENGINE_DIED, self._fail_all)

    def _fail_all(self) -> None:
        self._engine.output_processor.propagate_error(EngineDeadError())

    def shutdown(self, shutdown: Callable[[float | None], None], timeout: float | None = None) -> None:
        """Drain before the engine stops.

        On a signal, vLLM calls this from another thread while HTTP is still being served. It calls it again
        as the process exits.
        """
        first, self._stopping = not self._stopping, True
        died = first and self._engine.errored
        if first and threading.current_thread() is not self._loop_thread:
            asyncio.run_coroutine_threadsafe(self._drain(timeout or 0), self._loop).result()
            shutdown(timeout)
            asyncio.run_coroutine_threadsafe(self._gateway.close(), self._loop).result()
            return
        shutdown(timeout)
        if died:
            raise SystemExit("turnstile: The engine died.")  # vLLM would exit with status 0.

    async def _drain(self, shutdown_timeout: float) -> None:
        # By default uvicorn waits for open connections without a limit, so a client that is not reading would
        # keep it running for ever.
        self._state.server.config.timeout_graceful_shutdown = 1
        settings = self._gateway.settings
        is_ours = getattr(self._state.args, "shutdown_timeout_is_ours", False)
        seconds = settings.drain_time if is_ours else drain_time(settings, shutdown_timeout)
        await self._gateway.inflight.drain(seconds, max(shutdown_timeout - seconds - SHUTDOWN_MARGIN, 0))
        await self._health.close()  # Stop the pings, because another thread is about to close their socket.


def drain_time(settings: Settings, shutdown_timeout: float) -> float:
    """How long to drain when the user has given --shutdown-timeout.

    The drain takes as much of that time as it safely can, unless the setting `drain_time` asks for less.
    """
    allowed = max(shutdown_timeout - SHUTDOWN_MARGIN, shutdown_timeout / 2)
    return min(settings.drain_time, allowed) if "drain_time" in settings.model_fields_set else allowed
