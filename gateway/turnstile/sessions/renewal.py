"""Keeping old turns from expiring while new ones build on them, without renewing each on every turn.

When a process reads an old turn's folder, it renews the folder for `store_ttl` plus a margin. It then uses
its cached copy for a time shorter than that margin, after which it reads and renews the folder again. So
whenever the copy is used, the folder has at least `store_ttl` left.
"""

import time
from collections.abc import Iterable

from turnstile.sessions.stores import Change, Store

_MARGIN, _FRESH = 0.06, 0.04
"""The margin, and the time for which a cached copy is used, as fractions of the `ttl`."""
_BATCH = 512


def with_margin(ttl: float) -> float:
    return ttl * (1 + _MARGIN)


def is_fresh(read_at: float, ttl: float) -> bool:
    """Whether a copy that was read at `read_at`, by `time.monotonic`, may still be used."""
    return time.monotonic() - read_at < ttl * _FRESH


async def renew(store: Store, folders: Iterable[str], ttl: float) -> None:
    changes = [Change(folder, ttl=with_margin(ttl)) for folder in folders]
    for start in range(0, len(changes), _BATCH):
        await store.write(changes[start : start + _BATCH])
