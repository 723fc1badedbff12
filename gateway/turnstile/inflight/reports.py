"""Reporting a turn to the metrics and the log.

A caller can choose its request's id, so the log always quotes the id and limits its length.
"""

import logging
from collections.abc import Sequence

from turnstile import metrics
from turnstile.history.policy import Fallback
from turnstile.history.prompt import Prompt
from turnstile.inflight.engine import Choice
from turnstile.stops.endings import ABORTS, Cause

logger = logging.getLogger(__name__)


class Reports:
    """A turn may have several prompts and choices, but each fallback and abort is reported once."""

    def __init__(self, request_id: str | None = None) -> None:
        """`request_id` is the `X-Request-Id`. Not every reply's id contains it, so each log line adds it."""
        self._caller = f" x_request_id={request_id[:200]!r}" if request_id else ""
        self._reported: set[Fallback | Cause] = set()

    def fallback(self, request: str | None, reason: Fallback | None) -> None:
        if reason and self._is_new(reason):
            logger.info("History fell back in request %.200r: reason=%s%s", request, reason, self._caller)

    def truncation(self, request: str | None, prompt: Prompt) -> None:
        if prompt.dropped or prompt.dropped_steps:
            logger.info(
                "Truncated request %.200r: dropped_turns=%d dropped_steps=%d%s",
                request,
                prompt.dropped,
                prompt.dropped_steps,
                self._caller,
            )

    def closed_thought(self, request: str | None, tokens: int) -> None:
        metrics.loops_closed.inc()
        logger.info(
            "Closed a looping thought in request %.200r: generated_tokens=%d%s", request, tokens, self._caller
        )

    def ending(self, choice: Choice, cause: Cause) -> None:
        metrics.endings.labels(cause).inc()
        if choice.reply.looped:
            metrics.loops.inc()
        if cause in ABORTS:
            metrics.aborted_prompt_tokens.labels(cause).inc(len(choice.prompt))
            metrics.aborted_generated_tokens.labels(cause).inc(len(choice.reply.tokens))

    def abort(self, request: str | None, cause: Cause, choices: Sequence[Choice]) -> None:
        """Does nothing for a `cause` that is not an abort."""
        if cause in ABORTS and self._is_new(cause):
            metrics.aborts.labels(cause).inc()
            cut = [choice for choice in choices if choice.ending and choice.ending.cause is cause]
            logger.info(
                "Aborted request %.200r: cause=%s prompt_tokens=%d generated_tokens=%d%s",
                request,
                cause,
                sum(len(choice.prompt) for choice in cut),
                sum(len(choice.reply.tokens) for choice in cut),
                self._caller,
            )

    def _is_new(self, event: Fallback | Cause) -> bool:
        is_new = event not in self._reported
        self._reported.add(event)
        return is_new
