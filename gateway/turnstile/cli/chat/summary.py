"""The line under a reply: why it ended, and how much of its prompt came from the cache."""

from collections.abc import Mapping
from typing import Any

from turnstile.stops.endings import Cause

_CUTS: dict[str | None, str] = {
    None: "token budget spent",
    Cause.CANCELLED: "cancelled",
    Cause.DEADLINE: "out of time",
    Cause.LOOP: "cut by the loop guard",
    Cause.SHUTDOWN: "server shutting down",
}
"""The words for a cut reply, by its `stop_reason`."""


def summary(response: Mapping[str, Any]) -> str:
    usage = response["usage"]
    parts = [
        _ending(response["status"], response.get("stop_reason")),
        _counted(usage["output_tokens"], "token"),
        f"{usage['input_tokens_details']['cached_tokens']} of {usage['input_tokens']} prompt tokens cached",
    ]
    if dropped := response.get("dropped_turns"):
        parts.append(f"{_counted(dropped, 'old turn')} left out to fit")
    return "; ".join(parts)


def _ending(status: str, reason: Any) -> str:
    if status != "completed":
        return _CUTS.get(reason, str(reason))
    if reason is None:
        return "end of turn"
    return f"stop token {reason}" if isinstance(reason, int) else f"stop {reason!r}"


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
