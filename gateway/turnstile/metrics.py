"""Turnstile's metrics, served by vLLM's own /metrics. docs/metrics.md describes them.

Counters and histograms are summed across API processes. A gauge shows the latest reading of any process.
Every label has a fixed set of values, and every series exists from the start, because Prometheus's `rate`
would miss the event that created a series.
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

markers_repaired = Counter("turnstile_markers_repaired", "Markers removed from the end of resent replies.")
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
store_size = Gauge(
    "turnstile_store_size_bytes", "The space that the store uses.", multiprocess_mode="mostrecent"
)
store_capacity = Gauge(
    "turnstile_store_capacity_bytes",
    "The size at which the store is full, or 0 if the store reports no limit.",
    multiprocess_mode="mostrecent",
)
