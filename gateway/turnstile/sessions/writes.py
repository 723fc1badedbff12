"""Making a write exactly once, on a store that may fail, or answer late or never.

A write that got no answer is settled by reading its *witness*, a value that only it could have left. If that
is not there, the write may still be on its way. So every write expects a *fence* of its own to be absent.
Once we have put up the fence and the witness is still not there, the write can never land, so we try again.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from turnstile.errors import OutcomeUnknown, Unavailable, Unsettled
from turnstile.sessions.codec import new_id
from turnstile.sessions.stores import Change, Place, Store

Values = Mapping[Place, bytes | None]

EDIT_TIME = 4.0
"""How long to go on settling a write that holds no reply, and so is cheap for its client to send again."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_FENCE_TTL = 3600
"""Longer than TCP goes on resending a packet."""


class Overtaken(Unavailable):
    """What the write was based on has changed, so trying it again cannot help. The request may be resent."""


@dataclass(frozen=True, slots=True)
class Write:
    changes: Sequence[Change] = ()
    expect: Values = field(default_factory=dict)
    witness: Values = field(default_factory=dict)
    keyed: bool = False
    """Whether it records an `Idempotency-Key`, which makes its request safe to resend in any case."""

    def __add__(self, other: "Write") -> "Write":
        """Both as one. The first witness serves for all."""
        return Write(
            [*self.changes, *other.changes],
            {**self.expect, **other.expect},
            self.witness or other.witness,
            self.keyed or other.keyed,
        )


Plan = Callable[[bool], Awaitable[Write]]
"""Draws up a write. Given true, the last one's expectations did not hold, so it must look at the store."""


async def settle(store: Store, plan: Plan, seconds: float = EDIT_TIME, *, insist: bool = False) -> None:
    """Returns once the write has landed. Of what it raises, only `OutcomeUnknown` forbids a resend.

    After a failure it goes on for `seconds`, if the write is in doubt or the caller `insist`s.
    """
    loop = asyncio.get_running_loop()
    in_doubt: tuple[Write, Place] | None = None
    outdated, deadline, pause = False, math.inf, _FIRST_PAUSE
    while True:
        try:
            if in_doubt and await _has_landed(store, *in_doubt):
                return
            in_doubt = None
            write, fence = await plan(outdated), (new_id("fence"), "up")
            try:
                if await store.write(write.changes, {**write.expect, fence: None}):
                    return
            except Unsettled:
                in_doubt = write, fence
                raise
            outdated = True
        except Overtaken:
            raise
        except Unavailable as error:
            deadline = min(deadline, loop.time() + seconds)
            if loop.time() >= deadline or not (insist or in_doubt):
                if in_doubt and not in_doubt[0].keyed:
                    raise OutcomeUnknown from error
                raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


async def _has_landed(store: Store, write: Write, fence: Place) -> bool:
    """If not, it never will."""
    places, values = list(write.witness), list(write.witness.values())
    if await store.read(places) == values:
        return True
    await store.write([Change(fence[0], put={fence[1]: b""}, ttl=_FENCE_TTL, essential=True)])
    return await store.read(places) == values
