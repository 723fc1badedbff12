"""Letting a client's next request see the turn that it has just hung up on.

Under `on_disconnect: keep`, a turn is stored a moment after its client has left, and by then the client's
next request may have reached any replica. So such a turn labels its leases, on its conversation and on its
response, and whoever needs either looks at the label:

    KEPT      Its process has noticed no hang-up yet. One may be on its way, so wait briefly.
    HUNG_UP   It is being stored. Wait until that is done.
"""

import asyncio

from turnstile.sessions.leases import Lease

KEPT, HUNG_UP = b"kept", b"hung up"

BEFORE_A_REFUSAL = 2.0
"""How long a hang-up gets to be noticed, where the request would otherwise be a 409 or a 404."""
BEFORE_A_READ = 0.25
"""The same, where it is answered in any case, and so pays this whenever a kept turn is running."""

_POLL = 0.025


async def wait_for_kept_turn(lease: Lease, notice_time: float, commit_time: float) -> bool:
    """Whether a kept turn held the lease, and has now given it up."""
    now = asyncio.get_running_loop().time
    began, (holder, label) = now(), await lease.holder()
    while label and now() - began < notice_time + (commit_time if label == HUNG_UP else 0):
        await asyncio.sleep(_POLL)
        latest, label = await lease.holder()
        if latest != holder:
            return True
    return False
