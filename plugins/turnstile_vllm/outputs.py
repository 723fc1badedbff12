"""The hook through which the engine's tokens pass, and the way to end a reply from outside it."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import OutputProcessorOutput
from vllm.v1.metrics.stats import IterationStats

from turnstile import metrics
from turnstile.gateway import Gateway
from turnstile.inflight.turn import Api, Choice, Turn
from turnstile.stops.endings import ABORTS, Cause, Ending
from turnstile_vllm.seams import require, wrap

logger = logging.getLogger(__name__)

_FINISH = {
    Cause.END_OF_TURN: FinishReason.STOP,
    Cause.STOP: FinishReason.STOP,
    Cause.ERROR: FinishReason.ERROR,
}
_CAUSES = {
    FinishReason.STOP: Cause.END_OF_TURN,
    FinishReason.LENGTH: Cause.LENGTH,
    FinishReason.REPETITION: Cause.LOOP,
    FinishReason.ABORT: Cause.CANCELLED,
    FinishReason.ERROR: Cause.ERROR,
}


class ReplyText(IncrementalDetokenizer):
    """Stands where vLLM expects a detokenizer, and gives it the text that the `Reply` has released."""

    def __init__(self, turn: Turn, choice: Choice) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.turn = turn
        self.choice = choice
        self._whole = ""

    def get_next_output_text(self, finished: bool, delta: bool) -> str:
        text = self.choice.reply.release(final=finished)
        if delta:
            return text
        self._whole += text
        return self._whole


class Outputs:
    def __init__(self, engine: AsyncLLM, gateway: Gateway) -> None:
        require(engine, "collect_stats", "logger_manager")
        require(engine.output_processor, "request_states")
        self._engine = engine
        self._gateway = gateway
        self._states = engine.output_processor.request_states
        self._process = engine.output_processor.process_outputs
        wrap(engine.output_processor, "process_outputs", self._process_outputs)
        gateway.inflight.cut = self._cut

    def _process_outputs(
        self,
        process: Callable[..., OutputProcessorOutput],
        outputs: list[EngineCoreOutput],
        *args: Any,
        **kwargs: Any,
    ) -> OutputProcessorOutput:
        """Rewrite each output to end where its reply does. vLLM then formats and counts it as its own."""
        still_running = []
        for output in outputs:
            state = self._states.get(output.request_id)
            if state is None or not isinstance(text := state.detokenizer, ReplyText):
                continue
            if output.prefill_stats and text.turn.api is not Api.COMPLETIONS and text.choice.index == 0:
                prefill = output.prefill_stats
                metrics.prompt_cached.observe(prefill.num_cached_tokens / max(prefill.num_prompt_tokens, 1))
            if ending := self._advance(text.choice, output):
                if output.finish_reason is None:
                    # vLLM aborts only what it ended itself, and now takes this for the engine's doing.
                    still_running.append(output.request_id)
                _finish(output, ending)
                self._gateway.inflight.ended(text.turn, text.choice, ending)
                if ending.cause is Cause.LOOP:
                    self._gateway.spawn(self._release([], timed=True))
        processed = process(outputs, *args, **kwargs)
        processed.reqs_to_abort += still_running
        return processed

    def _advance(self, choice: Choice, output: EngineCoreOutput) -> Ending | None:
        if output.error is not None:
            return Ending(Cause.ERROR)
        try:
            kept = choice.reply.advance(
                output.new_token_ids, engine_stopped=output.finish_reason == FinishReason.STOP
            )
        except Exception:
            # This runs in the one task that serves every stream, so nothing may escape it.
            logger.exception("Matching failed, and request %r with it.", output.request_id)
            return Ending(Cause.ERROR)
        if kept < len(output.new_token_ids):
            _trim(output, kept)
        if choice.reply.ending or output.finish_reason is None:
            return choice.reply.ending
        if output.finish_reason == FinishReason.ABORT and self._gateway.inflight.draining:
            return Ending(Cause.SHUTDOWN)
        return Ending(_CAUSES[output.finish_reason])

    def _cut(self, turn: Turn, cause: Cause) -> None:
        """End a turn's choices now, whether they are queued, prefilling or decoding."""
        choices = [choice for choice in turn.unfinished if choice.admitted]
        if not choices:
            return
        running = [choice.engine_id for choice in choices if choice.engine_id in self._states]
        if cause in (Cause.DISCONNECT, Cause.ERROR):
            # Nobody will read the rest, so this is an abort as vLLM knows it.
            groups = {choice.engine_group for choice in choices}
            self._engine.output_processor.abort_requests(groups, internal=True)
        else:
            self._finish_now(running, Ending(cause))
        for choice in choices:
            self._gateway.inflight.ended(turn, choice, Ending(cause))
        self._gateway.spawn(self._release(running, timed=cause in ABORTS))

    def _finish_now(self, engine_ids: list[str], ending: Ending) -> None:
        """Pass off an empty last output as the engine's, so that the client gets its text and usage."""
        engine = self._engine
        stats = IterationStats() if engine.collect_stats else None
        for engine_id in engine_ids:
            output, timing = EngineCoreOutput(engine_id, []), self._states[engine_id].stats
            _finish(output, ending)
            # The engine's clock is not ours, so the last time that it gave has to do.
            self._process([output], timing.last_token_ts if timing else None, stats)
        if stats and engine.logger_manager:
            stats.time_to_first_tokens_iter.clear()  # No token was made.
            stats.inter_token_latencies_iter.clear()
            engine.logger_manager.record(None, stats, engine_idx=engine.logger_manager.engine_indexes[0])

    async def _release(self, engine_ids: list[str], *, timed: bool) -> None:
        began = time.monotonic()
        with suppress(EngineDeadError):
            await self._engine.engine_core.abort_requests_async(engine_ids)
            if timed:
                await self._engine.is_paused()  # The engine takes its messages in order.
                metrics.abort_release.observe(time.monotonic() - began)


def _finish(output: EngineCoreOutput, ending: Ending) -> None:
    output.finish_reason = _FINISH.get(ending.cause, FinishReason.LENGTH)
    output.stop_reason = ending.stop_reason


def _trim(output: EngineCoreOutput, kept: int) -> None:
    """Drop what a step of several tokens made after the end."""
    if output.routed_experts is not None:
        output.routed_experts = output.routed_experts[: kept - len(output.new_token_ids)]
    if output.new_logprobs is not None:
        output.new_logprobs = output.new_logprobs.slice_request(0, kept)
    if output.new_sampling_mask is not None:
        output.new_sampling_mask = output.new_sampling_mask.slice_request(0, kept)
    del output.new_token_ids[kept:]
