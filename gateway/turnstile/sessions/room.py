"""Checking that the store accepts writes, so that no reply is generated only to be refused at its commit.

The check writes one value to the folder `probe`, which expires after a second.
"""

import asyncio
import random

from turnstile.errors import Forbidden, Unavailable
from turnstile.sessions.stores import Change, Store, open_store
from turnstile.sessions.stores.base import cannot_work

_LARGE = 2**18


class Room:
    def __init__(self, store: Store) -> None:
        self.was_full = False
        """Set when a commit found the store full. A small write may still fit, so the next probe is large."""
        self._store = store
        self._probe: asyncio.Task[Unavailable | None] | None = None

    async def check(self) -> None:
        """Raise `Unavailable` if a write fails. Requests that arrive together share one probe."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._write())
        if error := await asyncio.shield(self._probe):
            raise error.with_traceback(None)

    async def _write(self) -> Unavailable | None:
        value = random.randbytes(_LARGE if self.was_full else 0)
        try:
            await self._store.write([Change("probe", put={"probe": value}, ttl=1)])
        except Unavailable as error:
            return error
        self.was_full = False
        return None


async def try_store(url: str) -> None:
    """Raise `StartError` if a server could never use the store, for instance if its user may not write."""
    store = await open_store(url)
    try:
        await Room(store).check()
    except Forbidden as error:
        raise cannot_work(store.location, error.__cause__ or error) from None
    except Unavailable:
        pass
    finally:
        await store.close()
