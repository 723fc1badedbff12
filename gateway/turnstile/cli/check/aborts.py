"""Do a cancel and a hang-up free the engine?

Within /v1, the evidence is the cancel route: it answers 200 for a request that is live, and 404 for one that
is not. Where vLLM's metrics can be believed, they add what the engine itself holds.
"""

import asyncio
from math import ceil
from time import monotonic

from turnstile.cli.check.gauges import Engine, Gauges, after_abort, at_rest
from turnstile.cli.check.replies import Reply
from turnstile.cli.check.results import (
    FIND_THE_CULPRIT,
    START_TURNSTILE,
    Outcome,
    Result,
    counted,
    failed,
    not_seen,
    passed,
)
from turnstile.cli.check.subject import Subject
from turnstile.cli.errors import Refused
from turnstile.stops.endings import Cause

_NO_ROUTE = (403, 404, 405, 501)
_MOMENT = 0.25
_PATIENCE = 2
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


async def cancel_frees(subject: Subject) -> Result:
    losses, result = 0, None
    # If the reply ends before its cancel arrives, the later cancels do not wait for a token.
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
            is_lost = had_begun and not await reply.ends(_patience(subject))
            await reply.hang_up()
        # One loss may be a replica that was too busy to answer in time.
        losses += is_lost
        if result and (result.outcome is Outcome.FAILED or not (is_lost and subject.has_store)):
            return result
        if losses == 2:
            break
    if losses == 2 and subject.has_store:
        return failed("A cancel got a 404 twice, though its reply was still running.", _SHARE_A_STORE)
    if losses:
        return result or not_seen("A cancel did not reach the process that had its reply.", _SHARE_A_STORE)
    return not_seen("Every reply ended in another way before its cancel could end it.", _LONGER_REPLY)


async def _ends_as_cancelled(subject: Subject, reply: Reply, before: Gauges | None) -> Result | None:
    """For a reply whose cancel was accepted. None if it ended by itself in the same moment."""
    accepted_at = monotonic()
    if not await reply.ends(_patience(subject)):
        return failed("The cancel was accepted, but the reply went on.", FIND_THE_CULPRIT)
    if reply.stop_reason != Cause.CANCELLED:
        if monotonic() - accepted_at < 1 + subject.latency:
            return None
        return failed(f"The cancel was accepted, but the reply ran on to {reply.ending}.", FIND_THE_CULPRIT)
    engine = await after_abort(subject, before, reply, _patience(subject))
    if engine is Engine.HELD:
        return failed("The cancel ended the reply, but the engine is still running it.", _REPORT)
    return _freed(f"The reply ended as cancelled after {counted(reply.tokens, 'token')}", engine)


async def hang_up_frees(subject: Subject) -> Result:
    # Asking whether a request is live also ends it, so each wait takes a new one.
    for grace in (_MOMENT, _patience(subject)):
        before = await at_rest(subject)
        reply = await _start_quiet(subject)
        await reply.hang_up()
        if reply.is_over:
            return not_seen("The reply was over before we could hang up.", _LONGER_REPLY)
        left_at = monotonic()
        engine = await after_abort(subject, before, reply, _patience(subject))
        if engine is not Engine.FREED:
            await asyncio.sleep(left_at + grace - monotonic())
        asked_at = monotonic()
        is_live = engine is not Engine.FREED and await _is_live(subject, reply)
        reply.is_over = True
        if engine is Engine.HELD and is_live is False:
            return failed("The server dropped the request, but the engine is still running it.", _REPORT)
        if engine is Engine.HELD or (is_live and grace > _MOMENT):
            return failed(f"The reply was still running {asked_at - left_at:.1f} s later.", _PASS_HANG_UPS)
        if is_live is None:
            return not_seen(f"There is no cancel route to ask, and {engine.value}.", _DIRECTLY)
        if not is_live:
            break

    # The control: a reply that nobody leaves has to last longer, and a cancel has to find it.
    control, lasted = await _start_quiet(subject), asked_at - _began_at(reply)
    if await control.ends(max(_began_at(control) + 1.5 * lasted - monotonic(), 0)):
        return not_seen("The request was gone, but so is one that nobody leaves.", _LONGER_REPLY)
    if engine is not Engine.FREED:
        if not reply.pieces:  # The two have to be asked for in the same way.
            control.name = control.request_id
        if not await _is_live(subject, control):
            return not_seen("The request seemed gone, but no cancel finds a live one either.", _DIRECTLY)
        control.is_over = True
    return _freed(f"The request was gone within {asked_at - left_at:.1f} s", engine)


def _began_at(reply: Reply) -> float:
    return reply.pieces[0].at if reply.pieces else reply.sent_at


async def _is_live(subject: Subject, reply: Reply) -> bool | None:
    """None if there is no route to ask."""
    try:
        return await subject.client.cancel(reply) or await subject.client.cancel_anywhere(reply)
    except Refused as refusal:
        if refusal.status not in _NO_ROUTE:
            raise
        return None


def _freed(detail: str, engine: Engine) -> Result:
    if engine is Engine.FREED:
        return passed(f"{detail}, and the engine fell idle.")
    return passed(
        f"{detail}.", f"The engine's own count of requests was not seen: {engine.value}.", _DIRECTLY
    )


def _patience(subject: Subject) -> float:
    """For what a sound server does within a step or two of its engine."""
    return _PATIENCE + 2 * subject.latency


def _first_token_time(subject: Subject) -> float:
    """How long to wait for one. A check goes on without it, because a proxy may be holding it."""
    return 2 + 2 * subject.latency


def _budget(subject: Subject) -> int:
    return max(ceil(60 * subject.pace), 256)


async def _start_quiet(subject: Subject) -> Reply:
    """It sends its first token and then nothing, as a request that is queued or unstreamed sends nothing.

    A flowing stream would spare a proxy that notices a hang-up only when it next writes.
    """
    tokens = _budget(subject)
    return await subject.start_long(tokens, _first_token_time(subject), stream_interval=tokens)
