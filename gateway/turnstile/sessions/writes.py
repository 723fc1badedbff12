"""Making a write exactly once, on a store that may fail, answer late, or never answer.

A write that got no answer is *in doubt*: it may have been applied, and sending it again could apply it twice.
Two devices settle the doubt:

- The write's *witness* is a value that only this write could have left. If the store has it, we are done.
- If the witness is not there, the write may still be on its way. So every write has a *fence*, a random place
  that it expects to be empty. Once we have put a value there, the write can no longer be applied.

After writing the fence we read the witness again. If it is still missing, it is safe to try again.

    fence_ID    up    an empty value, which expires after an hour
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from turnstile.errors import OutcomeUnknown, Unavailable, Unsettled
from turnstile.sessions.codec import new_id
from turnstile.sessions.stores import Change, Place, Store

_Values = Mapping[Place, bytes | None]

EDIT_TIME = 4.0
"""The seconds for which to keep settling a write that holds no reply, and so is cheap to send again."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_FENCE_TTL = 3600
"""Longer than TCP goes on resending a packet."""


class Overtaken(Unavailable):
    """What the write was based on has changed, so trying it again cannot help. The request may be resent."""


@dataclass(frozen=True, slots=True)
class Write:
    """Changes to apply together if the store holds the values in `expect`, and their witness."""

    changes: Sequence[Change] = ()
    expect: _Values = field(default_factory=dict)
    witness: _Values = field(default_factory=dict)
    keyed: bool = False
    """Whether it records an `Idempotency-Key`. If so, the request is safe to resend even while in doubt."""

    def __add__(self, other: "Write") -> "Write":
        """Combine two writes. They are applied together, so the first witness is enough for both."""
        return Write(
            [*self.changes, *other.changes],
            {**self.expect, **other.expect},
            self.witness or other.witness,
            self.keyed or other.keyed,
        )


Plan = Callable[[bool], Awaitable[Write]]
"""Builds the write to try. Its argument is called `outdated` throughout this package.

It is False at first, and the plan may then rely on what it has already read. It is True once a write's
expectations have failed, and the plan must then read the store again.
"""


async def settle(store: Store, plan: Plan, seconds: float = EDIT_TIME, *, insist: bool = False) -> None:
    """Make the write that `plan` builds, and return once it has been applied.

    After a failure, this keeps trying for `seconds` if the write is in doubt or if `insist` is set. It raises
    `OutcomeUnknown` if resending the request could store it twice. After any other error, a resend is safe.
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
    """Whether the write was applied. If it was not, this has written its fence, so it never will be."""
    places, values = list(write.witness), list(write.witness.values())
    if await store.read(places) == values:
        return True
    await store.write([Change(fence[0], put={fence[1]: b""}, ttl=_FENCE_TTL, essential=True)])
    return await store.read(places) == values
