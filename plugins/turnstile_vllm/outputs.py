"""The hook through which the engine's tokens pass."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput, RequestState

from turnstile import metrics
from turnstile.inflight.engine import Choice
from turnstile.inflight.registry import Inflight
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause, Ending
from turnstile_vllm.engine import VllmEngine, mark_ending
from turnstile_vllm.rescue import Rescue

_CAUSES = {
    FinishReason.STOP: Cause.END_OF_TURN,
    FinishReason.LENGTH: Cause.LENGTH,
    FinishReason.REPETITION: Cause.LOOP,
    FinishReason.ABORT: Cause.ABORT,
    FinishReason.ERROR: Cause.ERROR,
}


class ReplyText(IncrementalDetokenizer):
    """Takes the place of vLLM's detokenizer, and returns the text that the `Reply` has released."""

    def __init__(self, turn: Turn, choice: Choice) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.turn = turn
        self.choice = choice
        self.go_on: Callable[[EngineCoreOutput], None] | None = None
        """Called with the output in which the choice's looping thought is closed."""
        self._whole = ""

    def get_next_output_text(self, finished: bool, delta: bool) -> str:
        if finished:
            # A finished choice normally has its ending already, and then this does nothing. But vLLM's
            # `/abort_requests` finishes a choice with no output from the engine, and this call is the only
            # sign of it that we get.
            self.turn.finish(self.choice, Ending(Cause.ABORT))
        text = self.choice.reply.release(final=finished)
        if delta:
            return text
        self._whole += text
        return self._whole


class Outputs:
    def __init__(
        self, processor: OutputProcessor, engine: VllmEngine, inflight: Inflight, rescue: Rescue
    ) -> None:
        self._states = processor.request_states
        self._engine = engine
        self._inflight = inflight
        self._rescue = rescue

    def process(
        self,
        process: Callable[..., OutputProcessorOutput],
        outputs: list[EngineCoreOutput],
        *args: Any,
        **kwargs: Any,
    ) -> OutputProcessorOutput:
        """Rewrite each output to end where its reply does. vLLM then formats and counts it as its own."""
        still_running = []
        outputs = self._rescue.as_one_request(outputs)
        for output in outputs:
            state = self._states.get(output.request_id)
            if state is None or not isinstance(text := state.detokenizer, ReplyText) or text.choice.ending:
                continue
            turn, choice, tokens = text.turn, text.choice, output.new_token_ids
            if (prefill := output.prefill_stats) and turn.api.row.is_chat and choice.index == 0:
                metrics.prompt_cached.observe(prefill.num_cached_tokens / max(prefill.num_prompt_tokens, 1))
            if choice.logprobs is not None:
                choice.logprobs += _take_logprobs(output, state)
            ended = None if output.finish_reason is None else self._cause(output.finish_reason)
            if (kept := turn.advance(choice, tokens, ended)) < len(tokens):
                _trim(output, kept)
            if choice.forced and (go_on := text.go_on):
                text.go_on = None
                go_on(output)
            if ending := choice.ending:
                mark_ending(output, ending)
                if ended is None:
                    # We set `finish_reason`, so vLLM believes that the engine finished, and sends no abort.
                    still_running.append(output.request_id)
                if ending.cause is Cause.LOOP:
                    # vLLM sends this abort itself, so we only time it.
                    rank = choice.engine_rank
                    self._engine.release([], ending.cause, [] if rank is None else [rank])
        processed = process(outputs, *args, **kwargs)
        processed.reqs_to_abort += still_running
        return processed

    def _cause(self, reason: FinishReason) -> Cause:
        going_down = reason == FinishReason.ABORT and self._inflight.draining
        return Cause.SHUTDOWN if going_down else _CAUSES[reason]

    async def abort(
        self, turn: Turn, abort: Callable[..., Awaitable[None]], request_id: str | Iterable[str], **how: Any
    ) -> None:
        """Fail the turn if vLLM aborts one of its requests from the turn's own task.

        vLLM does that only when it gives the request up. An operator's abort comes from another task.
        """
        # Compare the id, because the garbage collector may close another request's generator in this task.
        if any(choice.engine_group == request_id for choice in turn.unfinished):
            await turn.fail()
        await abort(request_id, **how)


def _take_logprobs(output: EngineCoreOutput, state: RequestState) -> list[float]:
    """The logprobs of the sampled tokens. They are removed from `output` unless the client asked for them."""
    if (found := output.new_logprobs) is None:
        return []
    if state.logprobs_processor is None or state.logprobs_processor.num_logprobs is None:
        output.new_logprobs = None
    sampled: list[float] = found.logprobs[:, 0].tolist()
    return sampled


def _trim(output: EngineCoreOutput, kept: int) -> None:
    """Keep only the first `kept` tokens. A step of several tokens can run past the reply's end."""
    if output.routed_experts is not None:
        output.routed_experts = output.routed_experts[: kept - len(output.new_token_ids)]
    if output.new_logprobs is not None:
        output.new_logprobs = output.new_logprobs.slice_request(0, kept)
    if output.new_sampling_mask is not None:
        output.new_sampling_mask = output.new_sampling_mask.slice_request(0, kept)
    del output.new_token_ids[kept:]
