"""A claim that ends with the process that holds it."""

import asyncio
from contextlib import suppress
from uuid import uuid4

from turnstile.errors import Unavailable
from turnstile.sessions.stores import Change, Place, Store
from turnstile.tasks import keep_running


class Lease:
    """Lasts `ttl` seconds, and is renewed for as long as it is held."""

    def __init__(self, store: Store, subject: str, ttl: float) -> None:
        self.place: Place = (f"lease:{subject}", "holder")
        self._store = store
        self._ttl = ttl
        self._token = uuid4().bytes
        self._claimed = False
        self._renewer: asyncio.Task[None] | None = None

    @property
    def proof(self) -> dict[Place, bytes | None]:
        """For a write to expect, so that it fails if the lease has passed to someone else."""
        return {self.place: self._token}

    @property
    def release(self) -> Change:
        """Gives the lease up as part of a write, after which the holder calls `forget`."""
        return Change(self.place[0], clear=True)

    async def take(self) -> bool:
        claim = Change(self.place[0], put={self.place[1]: self._token}, ttl=self._ttl)
        self._claimed = True  # Already, because the write may land even if this is cancelled.
        self._claimed = await self._store.write([claim], {self.place: None})
        if self._claimed:
            self._renewer = asyncio.create_task(keep_running(self._renew))
        return self._claimed

    async def give_up(self) -> None:
        if self._claimed:
            self.forget()
            with suppress(Unavailable):  # Then it expires.
                await self._store.write([self.release], self.proof)

    def forget(self) -> None:
        if self._renewer:
            self._renewer.cancel()
        self._claimed, self._renewer = False, None

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._ttl / 3)
            with suppress(Unavailable):
                await self._store.write([Change(self.place[0], ttl=self._ttl)], self.proof)
