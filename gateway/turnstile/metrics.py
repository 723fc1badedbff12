"""Turnstile's metrics, served by vLLM's own /metrics. docs/metrics.md describes them.

Counters and histograms add up across API processes, and a gauge is the latest reading of any. Every label
comes from an enum, and every series exists from the start, so that a rate sees its first event.
"""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from turnstile.history.policy import Fallback
from turnstile.stops.endings import ABORTS, Cause


def _counter(name: str, description: str, label: str, values: Iterable[str]) -> Counter:
    counter = Counter(name, description, [label], namespace="turnstile")
    for value in sorted(values):
        counter.labels(value)
    return counter


endings = _counter("endings", "Replies that ended, one for each choice.", "cause", Cause)
aborts = _counter("aborts", "Requests that were aborted.", "cause", ABORTS)
aborted_prompt_tokens = _counter(
    "aborted_prompt_tokens", "Prompt tokens of aborted replies.", "cause", ABORTS
)
aborted_generated_tokens = _counter(
    "aborted_generated_tokens", "Tokens generated for aborted replies.", "cause", ABORTS
)
abort_release = Histogram(
    "turnstile_abort_release_seconds",
    "Time from an abort until the engine has dealt with it.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
)
loops = Counter("turnstile_loops", "Replies that the loop guard found looping, whether or not it cut them.")
loops_closed = Counter("turnstile_loops_closed", "Replies whose looping thought was closed instead of cut.")

markers_repaired = Counter("turnstile_markers_repaired", "Markers dropped from the end of resent replies.")
escaped_prompts = Counter(
    "turnstile_escaped_prompts", "Prompts whose chat spelled a control token, which was kept as text."
)
history_fallbacks = _counter(
    "history_fallbacks", "Prompts that could not be built under the history policy.", "reason", Fallback
)
prompt_cached = Histogram(
    "turnstile_prompt_cached_ratio",
    "The share of each prompt that came from vLLM's prefix cache.",
    buckets=(0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1),
)
store_errors = Counter("turnstile_store_errors", "Reads and writes that the store failed.")
store_latency = Histogram(
    "turnstile_store_latency_seconds",
    "Time from asking the store until its answer or its failure, with any wait for a connection.",
    ["operation"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
)
for _operation in ("read", "write"):
    store_latency.labels(_operation)
store_size = Gauge("turnstile_store_size_bytes", "What the store takes up.", multiprocess_mode="mostrecent")
store_capacity = Gauge(
    "turnstile_store_capacity_bytes",
    "The size at which the store is full, or 0 if it does not say.",
    multiprocess_mode="mostrecent",
)
