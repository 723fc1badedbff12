"""Making a write exactly once, on a store that may fail, or answer late or never.

A write is safe to repeat because it expects what it changes: once it has landed, its expectations no longer
hold, so a second copy does nothing, however late it arrives. A write that got no answer is settled by
reading its *witness*, a value that only it could have left.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from turnstile.errors import OutcomeUnknown, Refusal, Unavailable, Unsettled
from turnstile.sessions.stores import Change, Place, Store

Values = Mapping[Place, bytes | None]

EDIT_TIME = 4.0
"""How long to go on settling a write that holds no reply, and so is cheap for its client to send again."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


class Overtaken(Unavailable):
    """What the write was based on has changed, so trying it again cannot help."""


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
    in_doubt: dict[int, Write] = {}
    outdated, deadline, pause = False, math.inf, _FIRST_PAUSE

    async def has_landed() -> bool:
        for write in in_doubt.values():
            if await store.read(list(write.witness)) == list(write.witness.values()):
                return True
        return False

    while True:
        try:
            if await has_landed():
                return
            try:
                write = await plan(outdated)
            except Refusal:
                if await has_landed():  # It did so just now, and the plan took it for another's.
                    return
                raise
            try:
                if await store.write(write.changes, write.expect):
                    return
            except Unsettled:
                in_doubt[hash(tuple(write.witness.items()))] = write
                raise
            outdated = True
        except Unavailable as error:
            deadline = min(deadline, loop.time() + seconds)
            if isinstance(error, Overtaken) or loop.time() >= deadline or not (insist or in_doubt):
                if all(write.keyed for write in in_doubt.values()):
                    raise
                raise OutcomeUnknown from error
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
