"""vLLM's engine, as the gateway's `Engine`."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.stats import IterationStats

from turnstile import metrics
from turnstile.inflight.engine import Choice
from turnstile.stops.endings import ABORTS, Cause, Ending
from turnstile.tasks import Tasks
from turnstile_vllm.health import EngineHealth
from turnstile_vllm.ranks import Ranks
from turnstile_vllm.releases import collects_stats

logger = logging.getLogger(__name__)

_FINISH = {
    Cause.END_OF_TURN: FinishReason.STOP,
    Cause.STOP: FinishReason.STOP,
    Cause.ERROR: FinishReason.ERROR,
    Cause.ABORT: FinishReason.ABORT,
}


def mark_ending(output: EngineCoreOutput, ending: Ending) -> None:
    """Set an output's finish reason and stop reason.

    Our own aborts are reported as `length`, which every client knows. An abort by vLLM stays `abort`.
    """
    output.finish_reason = _FINISH.get(ending.cause, FinishReason.LENGTH)
    output.stop_reason = None if ending.cause is Cause.ABORT else ending.stop_reason


class VllmEngine:
    def __init__(self, llm: AsyncLLM, health: EngineHealth) -> None:
        self._llm = llm
        self._outputs = llm.output_processor
        self._ranks = Ranks(llm)
        self._health = health
        self._tasks = Tasks()

    def trouble(self) -> str | None:
        return self._health.trouble()

    def suspension(self) -> str | None:
        return self._health.suspension()

    def abort(self, choices: Sequence[Choice], cause: Cause) -> None:
        first = self._ranks.all()[0]
        running: dict[int, list[str]] = {}
        for choice in choices:
            if choice.engine_id in self._outputs.request_states:
                rank = first if choice.engine_rank is None else choice.engine_rank
                running.setdefault(rank, []).append(choice.engine_id)
        if cause is Cause.ERROR or (cause is Cause.DISCONNECT and not any(choice.kept for choice in choices)):
            # Nobody will read the reply, so vLLM's own abort is enough, and no last output is needed.
            self._outputs.abort_requests({choice.engine_group for choice in choices}, internal=True)
        else:
            for rank, engine_ids in running.items():
                self._finish_now(engine_ids, rank, Ending(cause))
        self.release([id_ for engine_ids in running.values() for id_ in engine_ids], cause, list(running))

    def _finish_now(self, engine_ids: list[str], rank: int, ending: Ending) -> None:
        """Give the output processor an empty last output, so that the client gets its text and usage."""
        loggers = self._llm.logger_manager
        stats = IterationStats() if collects_stats(self._llm) else None
        for engine_id in engine_ids:
            output, timing = EngineCoreOutput(engine_id, []), self._outputs.request_states[engine_id].stats
            mark_ending(output, ending)
            # Timestamps are on the engine's clock, which we cannot read, so reuse the last one that it sent.
            self._outputs.process_outputs([output], timing.last_token_ts if timing else None, stats)
        if stats and loggers:
            stats.time_to_first_tokens_iter.clear()  # This output has no token to time.
            stats.inter_token_latencies_iter.clear()
            loggers.record(None, stats, engine_idx=rank)

    def release(self, engine_ids: list[str], cause: Cause, ranks: Collection[int] = ()) -> None:
        """Abort `engine_ids` in the engines, and time how long they take to handle an abort.

        The engines that are timed are those of `ranks`, or all of them if it is empty.
        """

        async def send() -> None:
            began = time.monotonic()
            with suppress(EngineDeadError):
                await self._llm.engine_core.abort_requests_async(engine_ids)
                if cause in ABORTS:
                    # An engine handles its messages in order, so it answers the ping after the abort.
                    await self._ranks.ping(ranks or None)
                    metrics.abort_release.observe(time.monotonic() - began)

        self._tasks.spawn(send())

    async def reject(self, kv_transfer_params: Mapping[str, Any] | None, headers: Mapping[str, str]) -> None:
        params = dict(kv_transfer_params or {})
        if not (params.get("do_remote_prefill") and self._llm.vllm_config.kv_transfer_config):
            return
        request: Any = SimpleNamespace(headers=headers)
        try:
            await self._llm.notify_kv_transfer_request_rejected(
                uuid4().hex, params, data_parallel_rank=OpenAIServingChat._get_data_parallel_rank(request)
            )
        # The caller must still get its refusal. The blocks are freed when their lease ends.
        except Exception:
            logger.warning("The prefill server could not be told of a refused request.", exc_info=True)

    async def close(self) -> None:
        await self._tasks.close()
