"""Does a stream arrive as it is made?

A fast engine fills a proxy's buffer so quickly that the delay looks like jitter. So the first stream uses
`stream_interval` to get its first token at once and all the others at the end. One token fills no buffer, so
a buffering proxy holds it until the end, however fast the engine is. After that, an ordinary stream catches
a proxy that lets the start through and buffers the rest.
"""

from itertools import pairwise
from math import ceil, inf
from typing import Any

from turnstile.cli.check.replies import SeenReply
from turnstile.cli.check.results import CheckResult, failed, not_seen, passed
from turnstile.cli.check.subject import Subject
from turnstile.cli.terminal import counted
from turnstile.stops.endings import Cause

_PAUSE = 0.25
"""Longer than the jitter of a network or a busy client."""
_INSTANT = 0.02
_IMPOSSIBLE_PACE = 5000
"""In tokens a second. No engine writes one reply this fast."""
_TRIES = 5
_UNBUFFER = (
    "Have every proxy on the way pass text/event-stream on as it comes, uncompressed. In nginx, set "
    "proxy_buffering off or stop ignoring X-Accel-Buffering; in Traefik, remove the buffering middleware."
)


async def stream_flows(subject: Subject) -> CheckResult:
    tokens, was_held = max(ceil(subject.pace), 8), False
    for _ in range(_TRIES):
        reply = await _stream(subject, tokens, stream_interval=tokens)
        took, lead = reply.pieces[-1].at - reply.sent_at, reply.pieces[-1].at - reply.pieces[0].at
        if lead >= min(_PAUSE, max(took / 2, _INSTANT)):
            return await _in_bursts(subject, tokens) or passed(
                f"The first token came {lead:.2f} s before the last of {reply.tokens:,}."
            )
        # A wait in the queue delays the first token too, but then the others still take time.
        if took >= subject.latency + _PAUSE and reply.tokens >= max(lead * _IMPOSSIBLE_PACE, 4):
            if was_held:
                together = f"all {reply.tokens:,} tokens came at once"
                return failed(f"Nothing came for {took:.1f} s, and then {together}.", _UNBUFFER)
            was_held = True
        tokens *= 4
    return not_seen(
        f"A reply of {counted(reply.tokens, 'token')} was over too soon to show it.",
        "Check a server that allows a longer reply.",
    )


async def _stream(subject: Subject, tokens: int, **fields: Any) -> SeenReply:
    seconds = subject.latency + max(2, 8 / subject.pace)
    while True:
        # A long prompt's ids could fill a buffer.
        reply = await subject.start_long(tokens, inf, max_time=seconds, return_token_ids=False, **fields)
        await reply.ends(None)
        subject.time(reply)
        if reply.tokens > 1 or reply.stop_reason != Cause.DEADLINE:
            return reply
        seconds *= 2  # It spent its time in the queue.


async def _in_bursts(subject: Subject, tokens: int) -> CheckResult | None:
    for _ in range(2):
        reply = await _stream(subject, tokens)
        if (held := _held(reply)) <= len(reply.pieces) / 2:
            return None
    return failed(f"{held} of {len(reply.pieces)} events came in bursts, each after a pause.", _UNBUFFER)


def _held(reply: SeenReply) -> int:
    """How many events came in bursts, each right after a pause.

    When the server itself has paused, it sends all that it has in one event. So a burst is a proxy's doing.
    """
    held, resumed = 0, -inf
    for before, piece in pairwise(reply.pieces):
        if piece.at - before.at >= _PAUSE:
            resumed = piece.at
        else:
            held += piece.at - resumed <= _INSTANT
    return held
