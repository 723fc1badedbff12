"""Letting a client's next request see the turn that the client has just hung up on.

Under `on_disconnect: keep`, a turn is stored a moment after its client has left. By then the client's next
request may have reached any replica. So such a *kept* turn puts a label on the leases that it holds on its
conversation and its response. A request that needs either of those reads the label:

    KEPT      The turn's process has noticed no hang-up. It may be about to, so wait briefly.
    HUNG_UP   The client has hung up, and the turn is being stored. Wait until that is done.
"""

import asyncio

from turnstile.sessions.leases import Lease

KEPT, HUNG_UP = b"kept", b"hung up"

BEFORE_A_REFUSAL = 2.0
"""The seconds to wait for a hang-up to be noticed, if the request would otherwise get a 409 or a 404."""
BEFORE_A_READ = 0.25
"""The same wait for a plain read. It is shorter, because every read during a kept turn has to sit it out."""

_POLL = 0.025


async def wait_for_kept_turn(lease: Lease, notice_time: float, commit_time: float) -> bool:
    """Wait while a kept turn holds the lease. Returns True if one held it and has now given it up.

    This waits up to `notice_time`, plus `commit_time` once the label says that the client has hung up.
    """
    now = asyncio.get_running_loop().time
    began, (holder, label) = now(), await lease.holder()
    while label and now() - began < notice_time + (commit_time if label == HUNG_UP else 0):
        await asyncio.sleep(_POLL)
        latest, label = await lease.holder()
        if latest != holder:
            return True
    return False
