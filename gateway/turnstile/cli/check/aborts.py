"""Do a cancel and a hang-up free the engine?

A proxy may pass on only the paths under /v1, so the main evidence is the cancel route: it answers 200 for a
request that is live, and 404 for one that is not. If vLLM's metrics can be read and trusted (see `gauges`),
they also show whether the engine itself has let go of the request.
"""

import asyncio
from math import ceil
from time import monotonic

from turnstile.cli.check.gauges import EngineState, Gauges, after_abort, at_rest
from turnstile.cli.check.replies import SeenReply
from turnstile.cli.check.results import (
    START_TURNSTILE,
    TRY_WITHOUT_PROXY,
    CheckOutcome,
    CheckResult,
    failed,
    not_seen,
    passed,
)
from turnstile.cli.check.subject import Subject
from turnstile.cli.errors import Refused
from turnstile.cli.terminal import counted
from turnstile.stops.endings import Cause

_NO_ROUTE = (403, 404, 405, 501)
_MOMENT = 0.25
_STEP_SECONDS = 2
_LONGER_REPLY = "Check a server that allows a longer reply, with a larger context or max_time."
_DIRECTLY = "Run the check on one replica, with no proxy between, while it is idle."
_PASS_HANG_UPS = (
    "Have every proxy on the way close its request when its client leaves; in nginx, turn off "
    "proxy_ignore_client_abort and caching. Until then, set max_time so that no reply runs for long."
)
_SHARE_A_STORE = (
    "A cancel reaches other processes through the store, so give all replicas the same one. "
    "With owner_header, the proxy has to name the same owner on every route."
)
_REPORT = "Report it with the server's log, its flags and turnstile --version."


async def cancel_frees(subject: Subject) -> CheckResult:
    losses, result = 0, None
    # A short reply may end before its cancel arrives. So the last two tries cancel without waiting for a
    # first token.
    for wait in (_first_token_time(subject), _first_token_time(subject), 0, 0):
        before = await at_rest(subject)
        reply = await subject.start_long(_budget(subject), wait)
        had_begun = bool(reply.pieces)
        try:
            found = await subject.client.cancel(reply)
        except Refused as refusal:
            if refusal.status not in _NO_ROUTE:
                raise
            return failed(f"There is no route to cancel by. {refusal}", START_TURNSTILE)
        if found or await subject.client.cancel_anywhere(reply):
            result = await _ends_as_cancelled(subject, reply, before)
            is_lost = had_begun and not found
        else:
            is_lost = had_begun and not await reply.ends(_step_timeout(subject))
            await reply.hang_up()
        # A cancel is lost if it gets a 404 for a running reply. One loss proves nothing, since the replica
        # that has the reply may have been too busy to answer in time.
        losses += is_lost
        if result and (result.outcome is CheckOutcome.FAILED or not (is_lost and subject.has_store)):
            return result
        if losses == 2:
            break
    if losses == 2 and subject.has_store:
        return failed("A cancel got a 404 twice, though its reply was still running.", _SHARE_A_STORE)
    if losses:
        return result or not_seen("A cancel did not reach the process that had its reply.", _SHARE_A_STORE)
    return not_seen("Every reply ended in another way before its cancel could end it.", _LONGER_REPLY)


async def _ends_as_cancelled(subject: Subject, reply: SeenReply, before: Gauges | None) -> CheckResult | None:
    """Judge a reply whose cancel was accepted. None if the reply ended by itself in the same moment."""
    accepted_at = monotonic()
    if not await reply.ends(_step_timeout(subject)):
        return failed("The cancel was accepted, but the reply went on.", TRY_WITHOUT_PROXY)
    if reply.stop_reason != Cause.CANCELLED:
        if monotonic() - accepted_at < 1 + subject.latency:
            return None
        return failed(f"The cancel was accepted, but the reply ran on to {reply.ending}.", TRY_WITHOUT_PROXY)
    engine = await after_abort(subject, before, reply, _step_timeout(subject))
    if engine is EngineState.HELD:
        return failed("The cancel ended the reply, but the engine is still running it.", _REPORT)
    return _freed(f"The reply ended as cancelled after {counted(reply.tokens, 'token')}", engine)


async def hang_up_frees(subject: Subject) -> CheckResult:
    # The only way to ask whether a request is live is to cancel it, so each wait needs a new request.
    for grace in (_MOMENT, _step_timeout(subject)):
        before = await at_rest(subject)
        reply = await _start_quiet(subject)
        await reply.hang_up()
        if reply.is_over:
            return not_seen("The reply was over before we could hang up.", _LONGER_REPLY)
        left_at = monotonic()
        engine = await after_abort(subject, before, reply, _step_timeout(subject))
        if engine is not EngineState.FREED:
            await asyncio.sleep(left_at + grace - monotonic())
        asked_at = monotonic()
        is_live = engine is not EngineState.FREED and await _is_live(subject, reply)
        reply.is_over = True
        if engine is EngineState.HELD and is_live is False:
            return failed("The server dropped the request, but the engine is still running it.", _REPORT)
        if engine is EngineState.HELD or (is_live and grace > _MOMENT):
            return failed(f"The reply was still running {asked_at - left_at:.1f} s later.", _PASS_HANG_UPS)
        if is_live is None:
            return not_seen(f"There is no cancel route to ask, and {engine.value}.", _DIRECTLY)
        if not is_live:
            break

    # The request is gone, but it may have ended by itself, or our cancels may never find anything. So run
    # a control without a hang-up: it has to last longer, and a cancel has to find it.
    control, lasted = await _start_quiet(subject), asked_at - _began_at(reply)
    if await control.ends(max(_began_at(control) + 1.5 * lasted - monotonic(), 0)):
        return not_seen("The request was gone, but one without a hang-up ends as soon.", _LONGER_REPLY)
    if engine is not EngineState.FREED:
        if not reply.pieces:  # The first request's own id never arrived, so name both by X-Request-Id.
            control.name = control.request_id
        if not await _is_live(subject, control):
            return not_seen("The request seemed gone, but no cancel finds a live one either.", _DIRECTLY)
        control.is_over = True
    return _freed(f"The request was gone within {asked_at - left_at:.1f} s", engine)


def _began_at(reply: SeenReply) -> float:
    return reply.pieces[0].at if reply.pieces else reply.sent_at


async def _is_live(subject: Subject, reply: SeenReply) -> bool | None:
    """None if there is no route to ask."""
    try:
        return await subject.client.cancel(reply) or await subject.client.cancel_anywhere(reply)
    except Refused as refusal:
        if refusal.status not in _NO_ROUTE:
            raise
        return None


def _freed(detail: str, engine: EngineState) -> CheckResult:
    if engine is EngineState.FREED:
        return passed(f"{detail}, and the engine fell idle.")
    return passed(
        f"{detail}.", f"The engine's own count of requests was not seen: {engine.value}.", _DIRECTLY
    )


def _step_timeout(subject: Subject) -> float:
    """How long to wait for something that a healthy server does within a step or two of its engine."""
    return _STEP_SECONDS + 2 * subject.latency


def _first_token_time(subject: Subject) -> float:
    """How long to wait for a first token. A check then goes on, because a proxy may be holding it back."""
    return 2 + 2 * subject.latency


def _budget(subject: Subject) -> int:
    return max(ceil(60 * subject.pace), 256)


async def _start_quiet(subject: Subject) -> SeenReply:
    """Start a reply that sends its first token and then stays silent, like a queued or unstreamed request.

    Some proxies notice a hang-up only when they next write, and a flowing stream would hide that fault.
    """
    tokens = _budget(subject)
    return await subject.start_long(tokens, _first_token_time(subject), stream_interval=tokens)
