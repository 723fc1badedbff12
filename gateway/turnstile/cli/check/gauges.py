"""Reading from vLLM's metrics whether the engine is still running a request.

The metrics count every client's requests, and they come from one replica only. So we trust them only while
the count of prompt tokens grows by exactly what we sent, which shows that this replica has our requests and
no others.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from time import monotonic

from prometheus_client.parser import text_string_to_metric_families

from turnstile.cli.check.replies import SeenReply
from turnstile.cli.check.subject import Subject
from turnstile.cli.errors import Failure

_RUNNING = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_PROMPT_TOKENS = "vllm:prompt_tokens_total"
_CACHE = "vllm:cache_config_info"
_POLL = 0.1


class EngineState(Enum):
    """Whether the engine has let go of a request, or else why the metrics cannot tell."""

    FREED = "freed"
    HELD = "held"
    NO_METRICS = "vLLM's /metrics does not answer here"
    NO_PROMPT = "the prompt's ids, by which the request is found in the metrics, had not arrived"
    SHARED = "the metrics also count other requests, or are another replica's"


@dataclass(frozen=True, slots=True)
class Gauges:
    running: float
    prompt_tokens: float
    cache: Mapping[str, str]
    """vLLM's settings for its cache."""


async def read_gauges(subject: Subject) -> Gauges | None:
    if not subject.has_metrics:
        return None
    try:
        page = await subject.client.text("/metrics")
        # Parsing all the histograms would take longer than a poll.
        lines = [line for line in page.splitlines() if line.startswith((*_RUNNING, _PROMPT_TOKENS, _CACHE))]
        samples = [
            one for family in text_string_to_metric_families("\n".join(lines)) for one in family.samples
        ]
    except (Failure, ValueError):
        samples = []
    if not (running := [sample.value for sample in samples if sample.name in _RUNNING]):
        subject.has_metrics = False
        return None
    prompt_tokens = sum(sample.value for sample in samples if sample.name == _PROMPT_TOKENS)
    return Gauges(
        sum(running), prompt_tokens, next((one.labels for one in samples if one.name == _CACHE), {})
    )


async def at_rest(subject: Subject) -> Gauges | None:
    """Read the gauges once they show no request, or after a short wait. They lag one engine step behind."""
    until = monotonic() + min(0.5 + subject.latency, subject.left / 8)
    while True:
        gauges = await read_gauges(subject)
        if not (gauges and gauges.running and monotonic() < until):
            return gauges
        await asyncio.sleep(_POLL)


async def after_abort(
    subject: Subject, before: Gauges | None, reply: SeenReply, seconds: float
) -> EngineState:
    """Whether the engine lets go of `reply` within that time."""
    if before is None:
        return EngineState.NO_METRICS
    if not reply.prompt:
        return EngineState.NO_PROMPT
    if before.running:
        return EngineState.SHARED
    expected, until = before.prompt_tokens + len(reply.prompt), monotonic() + seconds
    while True:
        await asyncio.sleep(_POLL)
        if is_last := monotonic() > until:
            # Only a step of the engine refreshes the gauges, so force a step before blaming the engine.
            await subject.ping()
            expected += subject.overhead
        now = await (at_rest if is_last else read_gauges)(subject)
        if now is None or now.prompt_tokens != expected or now.running > 1:
            return EngineState.SHARED
        if not now.running:
            return EngineState.FREED
        if is_last:
            return EngineState.HELD
