"""One span for each choice, in the caller's trace, that says why it ended and what its prompt left out.

vLLM makes its span when it processes a choice's last output, and reads the caller's trace from that output.
But a discarded choice has no last output, and an aborted choice has one with no trace. So we hold vLLM's span
back until the turn has closed, for whatever reason. Then we have vLLM make it, and add our attributes.

None of this is installed unless vLLM's tracing is on.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.serve.elastic_ep.middleware import ScalingMiddleware
from vllm.tracing import (
    SpanAttributes,
    SpanKind,
    extract_trace_context,
    extract_trace_headers,
    instrument_manual,
)
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.metrics.stats import IterationStats, RequestStateStats

from turnstile.inflight.engine import Choice
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause
from turnstile_vllm.outputs import ReplyText

_KEY = "turnstile_trace"

_Attributes = dict[str, str | int | bool]


@dataclass(slots=True)
class _Trace:
    """What one request's spans need. It is kept in the ASGI request's state."""

    headers: Mapping[str, str]
    states: dict[str, RequestState] = field(default_factory=dict)
    """vLLM's state of each choice, by the engine's request id. vLLM drops it when the choice ends."""


@dataclass(frozen=True, slots=True)
class _Amendment:
    added: _Attributes
    removed: list[str]
    end_time: int


class Tracing:
    def __init__(self, processor: OutputProcessor) -> None:
        self._processor = processor
        self._amendment: _Amendment | None = None
        """The changes to the span that vLLM is making at this moment."""

    def enter(
        self,
        call: Callable[..., Awaitable[None]],
        middleware: ScalingMiddleware,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> Awaitable[None]:
        if scope["type"] == "http":
            scope.setdefault("state", {})[_KEY] = _Trace(extract_trace_headers(Headers(scope=scope)))
        return call(middleware, scope, receive, send)

    def add_choice(
        self, turn: Turn, add: Callable[..., None], request: EngineCoreRequest, *args: Any, **kwargs: Any
    ) -> None:
        add(request, *args, **kwargs)
        trace: _Trace = turn.state[_KEY]
        trace.states[request.request_id] = self._processor.request_states[request.request_id]

    def hold_back(
        self,
        make_span: Callable[[EngineCoreOutput, RequestState, IterationStats | None], None],
        output: EngineCoreOutput,
        state: RequestState,
        stats: IterationStats | None,
    ) -> None:
        if self._amendment or not isinstance(state.detokenizer, ReplyText):
            make_span(output, state, stats)

    def report(self, turn: Turn) -> None:
        """Make the turn's spans. Call this once the turn has closed."""
        if not turn.cancellable:
            return
        trace: _Trace = turn.state[_KEY]
        for choice in turn.choices:
            state = trace.states[choice.engine_id]
            if state.stats and choice.ended_at:
                self._have_vllm_report(turn, choice, state, trace.headers)
            else:
                _report_untimed(turn, choice, trace.headers)
        if not turn.choices:
            _report_untimed(turn, None, trace.headers)

    def _have_vllm_report(
        self, turn: Turn, choice: Choice, state: RequestState, headers: Mapping[str, str]
    ) -> None:
        assert state.stats is not None
        assert choice.ended_at is not None
        stats = IterationStats()
        stats.iteration_timestamp = choice.ended_at
        output = EngineCoreOutput(choice.engine_id, [], trace_headers=headers)
        self._amendment = _Amendment(_why(turn, choice), _unknown(state.stats), int(choice.ended_at * 1e9))
        try:
            self._processor.do_tracing(output, state, stats)
        finally:
            self._amendment = None

    def amend(self, make_span: Callable[..., None], **span: Any) -> None:
        if amendment := self._amendment:
            kept = {
                name: value for name, value in span["attributes"].items() if name not in amendment.removed
            }
            span |= {"attributes": kept | amendment.added, "end_time": amendment.end_time}
        make_span(**span)


def _report_untimed(turn: Turn, choice: Choice | None, headers: Mapping[str, str]) -> None:
    """Make a span where vLLM has no timings, as for a turn that never reached the engine."""
    attributes = _why(turn, choice)
    if turn.id:
        attributes[SpanAttributes.GEN_AI_REQUEST_ID] = turn.id
    instrument_manual(
        span_name="llm_request",
        start_time=int(turn.created_at * 1e9),
        attributes=attributes,
        context=extract_trace_context(headers),
        kind=SpanKind.SERVER,
    )


def _unknown(stats: RequestStateStats) -> list[str]:
    """The latencies to leave out, because vLLM would compute them from a timestamp that is still 0."""
    names = []
    if not (stats.queued_ts and stats.scheduled_ts):
        names.append(SpanAttributes.GEN_AI_LATENCY_TIME_IN_QUEUE)
    if not (stats.scheduled_ts and stats.num_generation_tokens):
        names += [
            SpanAttributes.GEN_AI_LATENCY_TIME_TO_FIRST_TOKEN,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_PREFILL,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_DECODE,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_INFERENCE,
        ]
    return names


def _why(turn: Turn, choice: Choice | None) -> _Attributes:
    """The attributes that we add to a span. None of them holds text from the caller."""
    cause = choice.ending.cause if choice and choice.ending else turn.aborted or Cause.ERROR
    policy = turn.options.policy if turn.api.row.is_chat else None
    discarded = Cause.ERROR if turn.refusal else Cause.DISCONNECT if turn.client_gone else None
    facts: dict[str, str | int | bool | None] = {
        "api": turn.api.value,
        "cause": cause.value,
        "choice": choice.index if choice else None,
        "discarded": discarded.value if discarded else None,
        "loop_closed": True if choice and choice.forced else None,
        "history.stop_words": policy.stop_words.value if policy else None,
        "history.tokens": policy.tokens.value if policy else None,
        "history.fallback": turn.history_fallback.value if turn.history_fallback else None,
        "dropped_turns": turn.dropped_turns,
        "dropped_steps": turn.dropped_steps,
    }
    return {f"turnstile.{name}": value for name, value in facts.items() if value is not None}
