"""Keeping old turns alive for as long as new ones build on them, without touching each on every turn.

A process that reads such a folder renews it for a little longer than `store_ttl`, and relies on its copy
for less than that margin. Then it reads and renews the folder again.
"""

import time
from collections.abc import Iterable

from turnstile.sessions.stores import Change, Store

_MARGIN, _FRESH = 0.06, 0.04
_BATCH = 512


def with_margin(ttl: float) -> float:
    return ttl * (1 + _MARGIN)


def is_fresh(read_at: float, ttl: float) -> bool:
    """`read_at` is by `time.monotonic`."""
    return time.monotonic() - read_at < ttl * _FRESH


async def renew(store: Store, folders: Iterable[str], ttl: float) -> None:
    changes = [Change(folder, ttl=with_margin(ttl)) for folder in folders]
    for start in range(0, len(changes), _BATCH):
        await store.write(changes[start : start + _BATCH])
