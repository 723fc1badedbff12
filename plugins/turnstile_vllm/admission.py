"""The hooks that send a turn's prompts to the engine, and give each choice a `Reply`."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer, FastIncrementalDetokenizer

from turnstile.gateway import Gateway
from turnstile.inflight.engine import Choice
from turnstile.inflight.thinking import ThinkingBudget
from turnstile.inflight.turn import Turn
from turnstile.pacing import pause_now_and_then
from turnstile.stops.loops import LoopGuard
from turnstile.stops.matcher import Plan
from turnstile.stops.reply import Reply
from turnstile.stops.spec import EndOfTurn
from turnstile_vllm.outputs import ReplyText
from turnstile_vllm.ranks import rank_of
from turnstile_vllm.reasoning import FindThoughts, Thoughts
from turnstile_vllm.releases import max_stop_ids
from turnstile_vllm.rescue import Rescue


@dataclass(frozen=True, slots=True)
class _Entering:
    """One prompt of a turn, on its way from the engine's `add_request` to the output processor's."""

    turn: Turn
    plan: Plan
    params: SamplingParams
    thoughts: Thoughts | None
    add: Callable[[Choice], None]
    hides_logprobs: bool
    """Whether only a trajectory needs the logprobs, and the client has not asked for them."""


_entering: ContextVar[_Entering | None] = ContextVar("turnstile_entering", default=None)


class Admission:
    def __init__(
        self,
        engine: AsyncLLM,
        gateway: Gateway,
        find_thoughts: FindThoughts,
        eos: Collection[int],
        rescue: Rescue,
    ) -> None:
        self._engine = engine
        self._gateway = gateway
        self._find_thoughts = find_thoughts
        self._eos = eos
        self._rescue = rescue

    async def add_request(
        self,
        turn: Turn,
        add: Callable[..., Awaitable[Any]],
        request_id: str,
        prompt: Any,
        params: Any,
        **others: Any,
    ) -> Any:
        if not (turn.cancellable and isinstance(params, SamplingParams)):
            return await add(request_id, prompt, params, **others)
        if metadata := turn.state.get("request_metadata"):
            turn.begin(metadata.request_id)
        async with turn.admit(params.n) as add_choice:
            entering = self._prepare(turn, params, others.get("reasoning_parser_kwargs"), add_choice)
            token = _entering.set(entering)
            try:
                return await add(request_id, prompt, entering.params, **others)
            finally:
                _entering.reset(token)

    def _prepare(
        self,
        turn: Turn,
        params: SamplingParams,
        parser_arguments: dict[str, Any] | None,
        add_choice: Callable[[Choice], None],
    ) -> _Entering:
        """Work out the prompt's stops, and the sampling parameters that the engine gets for it."""
        options, vocabulary = turn.options, self._gateway.model.vocabulary
        end = turn.profile.end if turn.profile and not params.ignore_eos else EndOfTurn()
        # Intake removed the caller's stops from the request, so any that are in `params` are the model's.
        end = EndOfTurn(end.ids.union(params.stop_token_ids or ()), (*end.texts, *(params.stop or ())))
        stops = replace(options.stops, include=options.stops.include or params.include_stop_str_in_output)

        thoughts = self._find_thoughts(turn, parser_arguments) if stops else None
        reasoning_end = thoughts.end if thoughts else None
        engine_ids = {vocabulary.id_of(reasoning_end or "")} if thoughts else stops.ids

        # Grammars and `min_tokens` must mask every stop id, so all go into `_all_stop_token_ids`. But a
        # caller's stop id must not end a thought, so when there may be one, the engine stops only on the end
        # of turn and on a stop id that closes the thought. vLLM accepts only so many stop ids. `Reply`
        # matches the rest itself.
        masked = list(dict.fromkeys([*end.ids, *stops.ids]))[: max_stop_ids() - len(self._eos)]
        params = params.clone()
        params.stop_token_ids = [token for token in masked if token in end.ids or token in engine_ids]
        params._all_stop_token_ids = params.all_stop_token_ids.union(masked)  # It has no setter.
        if options.no_repeat_ngram_size:
            params.extra_args = {
                **(params.extra_args or {}),
                "no_repeat_ngram_size": options.no_repeat_ngram_size,
            }
        if hides_logprobs := turn.is_recorded and params.num_logprobs is None:
            params.logprobs = 0  # This asks for the sampled token's logprob and no others.
        plan = Plan(stops, end, vocabulary, reasoning_end)
        return _Entering(turn, plan, params, thoughts, add_choice, hides_logprobs)

    def add_choice(
        self, add: Callable[..., None], request: EngineCoreRequest, *args: Any, **kwargs: Any
    ) -> None:
        add(request, *args, **kwargs)
        if (entering := _entering.get()) is None:
            return
        state = self._engine.output_processor.request_states[request.request_id]
        assert state.queue is not None
        prompt = request.prompt_token_ids or ()
        reply = self._reply(entering, _decoder(state.detokenizer), prompt)
        choice = Choice(state.request_index, prompt, reply, request.request_id, state.queue.request_id)
        state.detokenizer = text = ReplyText(entering.turn, choice)
        if entering.turn.options.closes_thoughts:
            choice.find_marker = partial(self._rescue.marker, request)
            text.go_on = partial(self._rescue.go_on, entering.turn, request, choice)
        if entering.turn.is_recorded:
            choice.logprobs, choice.thinking_budget = [], self._thinking_budget(entering.params)
        if entering.hides_logprobs and (processor := state.logprobs_processor):
            processor.num_logprobs = processor.logprobs = processor.cumulative_logprob = None
        entering.add(choice)

    async def send(
        self, send: Callable[[EngineCoreRequest], Awaitable[None]], request: EngineCoreRequest
    ) -> None:
        """Let other tasks run now and then. vLLM would send all of a prompt's choices without yielding."""
        if (entering := _entering.get()) and entering.params.n > 1:
            states = self._engine.output_processor.request_states
            if state := states.get(request.request_id):
                await pause_now_and_then(state.request_index, entering.params.n)
            if request.request_id not in states:  # An operator aborted the request while we were yielding.
                return
        await send(request)

    def route(self, choose: Callable[[EngineCoreRequest], bytes], request: EngineCoreRequest) -> bytes:
        identity = choose(request)
        state = self._engine.output_processor.request_states.get(request.request_id)
        if state and isinstance(state.detokenizer, ReplyText):
            state.detokenizer.choice.engine_rank = rank_of(identity)
        return identity

    def _thinking_budget(self, params: SamplingParams) -> ThinkingBudget | None:
        config = self._engine.vllm_config.reasoning_config
        if params.thinking_token_budget is None or config is None:
            return None
        start, end = config.reasoning_start_token_ids, config.natural_reasoning_end_token_ids
        return ThinkingBudget(params.thinking_token_budget, start, end) if start and end else None

    def _reply(self, entering: _Entering, decode: Callable[[int], str], prompt: Sequence[int]) -> Reply:
        settings, params, asked = self._gateway.settings, entering.params, entering.turn.options.loop_guard
        unasked = (
            settings.loop_guard != "off" and not params.ignore_eos and params.repetition_detection is None
        )
        guarded, closes = unasked if asked is None else asked, entering.turn.options.closes_thoughts
        return Reply(
            entering.plan,
            decode,
            min_tokens=params.min_tokens,
            shows_special=not params.skip_special_tokens,
            reasoning=entering.thoughts.follow(prompt) if entering.thoughts else None,
            guard=LoopGuard(settings.loop_rule) if guarded else None,
            cut_loops=bool(asked) or settings.loop_guard == "cut",
            next_guard=LoopGuard(settings.loop_rule) if guarded and closes else None,
        )


def _decoder(detokenizer: object) -> Callable[[int], str]:
    """A function that decodes the next token as vLLM does, but matches no stops and holds nothing back."""
    if not isinstance(detokenizer, BaseIncrementalDetokenizer):
        return lambda token: ""
    # The fast detokenizer never reads its `token_ids`, so they need not be kept up to date.
    if isinstance(detokenizer, FastIncrementalDetokenizer):
        return detokenizer.decode_next
    remember, decode_next = detokenizer.token_ids.append, detokenizer.decode_next

    def decode(token: int) -> str:
        remember(token)
        return decode_next(token)

    return decode
