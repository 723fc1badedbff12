"""Reporting how large the store is."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from turnstile import metrics
from turnstile.errors import Unavailable
from turnstile.sessions.stores.base import Store

_EVERY = 15.0


async def report_usage(store: Store) -> NoReturn:
    while True:
        with suppress(Unavailable):
            usage = await store.usage()
            metrics.store_size.set(usage.size)
            metrics.store_capacity.set(usage.capacity or 0)
        await asyncio.sleep(_EVERY)
