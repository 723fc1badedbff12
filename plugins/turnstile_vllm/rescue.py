"""Continuing a choice whose looping thought has been closed.

The engine cannot be given a token in the middle of a request. So we abort the request and send a second one,
the *sequel*. Its prompt is the old prompt, the reply so far and the marker. The output processor does not
know of the sequel: it keeps the old request's state, and gets the sequel's outputs under the old id.

The sequel cannot reuse the old id, for two reasons. The old request's last outputs may still be on their way.
And the engine applies each abort a second time at its next step, which would abort the sequel.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from copy import copy

import numpy as np
from msgspec.structs import replace
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.outputs import LogprobsLists

from turnstile.gateway import Gateway
from turnstile.inflight.engine import Choice
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause, Ending
from turnstile_vllm.closing import FindMarker
from turnstile_vllm.ranks import Ranks

logger = logging.getLogger(__name__)

_SUFFIX = "-closed"
"""A sequel's id is the old request's id with this suffix."""


class Rescue:
    def __init__(self, llm: AsyncLLM, gateway: Gateway, find_marker: FindMarker) -> None:
        self._llm = llm
        self._gateway = gateway
        self._find_marker = find_marker
        self._sequels: dict[str, Choice] = {}
        """The choices that have a sequel, by the old request's id."""

    def marker(self, request: EngineCoreRequest, choice: Choice) -> Sequence[int]:
        """The ids that close the thought in which `choice` has looped. Empty if it has to be cut."""
        if not self._can_go_on(request):
            return ()
        try:
            marker = self._find_marker(choice, request.reasoning_parser_kwargs)
        except Exception:
            logger.exception("The reasoning parser failed on a looping reply, which is cut.")
            return ()
        return marker if len(marker) < self._room(request, choice) else ()

    def _can_go_on(self, request: EngineCoreRequest) -> bool:
        config, params = self._llm.vllm_config, _params(request)
        # The engine reports these for every token that it samples, so the marker would have none.
        if config.model_config.return_sampling_mask or config.aux_output_config.enable_return_routed_experts:
            return False
        if request.prompt_embeds is not None or params.trace_decode_token_ids:
            return False
        extra = params.extra_args or {}
        transfer = extra.get("kv_transfer_params") or {}
        if transfer.get("do_remote_decode") or extra.get("ec_transfer_params"):
            return False
        # Media in shared memory, or on a prefill server, may have been freed by now.
        media = config.model_config.multimodal_config
        if request.mm_features and (transfer or (media and media.mm_processor_cache_type == "shm")):
            return False
        # A sequel's grammar starts from its beginning, which is wrong if the grammar has already consumed the
        # thought. Harmony's grammar does consume it, but also accepts a reply with no thought.
        binds_thought = request.reasoning_ended or config.structured_outputs_config.enable_in_reasoning
        return not (params.structured_outputs and binds_thought) or self._gateway.model.is_harmony

    def _room(self, request: EngineCoreRequest, choice: Choice) -> int:
        """How many more tokens the budget and the context allow."""
        context = self._llm.model_config.max_model_len - len(choice.prompt)
        return min(_params(request).max_tokens or context, context) - len(choice.reply.tokens)

    def go_on(self, turn: Turn, request: EngineCoreRequest, choice: Choice, output: EngineCoreOutput) -> None:
        """Append the marker to `output`, which is the old request's last, and send the sequel."""
        _append(output, choice.forced)
        if choice.ending:  # The marker was one of the caller's stops.
            return
        output.finish_reason = output.stop_reason = None
        self._sequels[request.request_id] = choice
        self._gateway.spawn(self._swap(turn, request, choice))

    async def _swap(self, turn: Turn, request: EngineCoreRequest, choice: Choice) -> None:
        try:
            sequel = replace(
                request,
                request_id=request.request_id + _SUFFIX,
                prompt_token_ids=[*choice.prompt, *choice.reply.tokens],
                sampling_params=_for_the_answer(_params(request), self._room(request, choice)),
                data_parallel_rank=self._rank(request, choice),
                reasoning_ended=True,
            )
            await self._llm.engine_core.abort_requests_async([request.request_id])
            if request.request_id in self._sequels:  # Otherwise the choice has been aborted meanwhile.
                await self._llm.engine_core.add_request_async(sequel)
        except EngineDeadError:
            pass  # vLLM fails every request then.
        except Exception:
            # No output will ever come for the choice, so nothing else would end it.
            logger.exception("Request %.200r could not go on after its thought, and is cut.", turn.id)
            turn.finish(choice, Ending(Cause.LOOP))
            self._gateway.engine.abort([choice], Cause.LOOP)

    def _rank(self, request: EngineCoreRequest, choice: Choice) -> int | None:
        """The `data_parallel_rank` that sends the sequel to the engine that has the thought in its cache.

        vLLM forgets which engine that was once the request has ended. Its load balancer reads this value as
        an index into this process's engines, and not as a rank.
        """
        ranks = Ranks(self._llm).all()
        return ranks.index(choice.engine_rank) if choice.engine_rank in ranks else request.data_parallel_rank

    def as_one_request(self, outputs: list[EngineCoreOutput]) -> list[EngineCoreOutput]:
        """Relabel each sequel's outputs as the old request's, and drop the old request's late outputs."""
        if not self._sequels:
            return outputs
        kept = []
        for output in outputs:
            old_id = output.request_id.removesuffix(_SUFFIX)
            if choice := self._sequels.get(output.request_id):
                # If the choice has ended, this is the empty last output that we made for it, and it is kept.
                if not choice.ending:
                    continue
            elif old_id in self._sequels:
                _relabel(output, old_id)
                if output.finished:
                    del self._sequels[old_id]
            kept.append(output)
        return kept

    async def abort(self, abort: Callable[[list[str]], Awaitable[None]], request_ids: list[str]) -> None:
        """Abort the sequels of `request_ids` too. Every abort passes here.

        A request that the output processor still has is only being replaced by its sequel, which must run.
        """
        live = self._llm.output_processor.request_states
        over = {id_ for id_ in request_ids if id_ in self._sequels and id_ not in live}
        for id_ in over:
            del self._sequels[id_]
        await abort([*request_ids, *(id_ + _SUFFIX for id_ in over)])


def _params(request: EngineCoreRequest) -> SamplingParams:
    assert request.sampling_params is not None
    return request.sampling_params


def _for_the_answer(params: SamplingParams, room: int) -> SamplingParams:
    params = copy(params)
    params.max_tokens = room
    params.min_tokens = 0  # No loop is detected before `min_tokens`, so it has been reached.
    if params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None:
        # The client already has the prompt's logprobs, and asking again would bypass the prefix cache.
        params.prompt_logprobs = params.prompt_logprob_token_ids = params.prompt_logprob_start = None
        params.skip_reading_prefix_cache = False
    extra = params.extra_args or {}
    if (extra.get("kv_transfer_params") or {}).get("do_remote_prefill"):
        # The prefill server has already freed the blocks that these parameters name.
        params.extra_args = {name: value for name, value in extra.items() if name != "kv_transfer_params"}
    return params


def _append(output: EngineCoreOutput, forced: Sequence[int]) -> None:
    """Append `forced` to the output. A forced token is certain, so it gets logprob 0 and no alternatives."""
    output.new_token_ids += forced
    if (sampled := output.new_logprobs) is not None:
        ids = np.tile(np.array(forced)[:, None], sampled.logprob_token_ids.shape[1])
        output.new_logprobs = LogprobsLists(
            np.concatenate([sampled.logprob_token_ids, ids]),
            np.pad(sampled.logprobs, [(0, len(forced)), (0, 0)]),
            np.pad(sampled.sampled_token_ranks, (0, len(forced)), constant_values=1),
        )


def _relabel(output: EngineCoreOutput, old_id: str) -> None:
    output.request_id = old_id
    # The metrics already have the old request's queueing and prefill, which the sequel's must not replace.
    output.prefill_stats = None
    if output.events:
        output.events = [event for event in output.events if event.type != EngineCoreEventType.QUEUED]
    if output.mm_cache_miss_hashes or (output.error and output.error.code == "engine_paused"):
        # The engine has lost the prompt's media, or accepts no new request. So the reply is cut at its loop.
        output.error, output.finish_reason = None, FinishReason.REPETITION
