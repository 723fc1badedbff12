"""A claim that ends with the process that holds it.

One task keeps all of a process's leases on a store, with calls that do not queue behind its requests. It
renews those that are held, takes back any that lapsed and that nobody else has taken, and clears those
that the store may hold though their holder has gone.
"""

import asyncio
from contextlib import suppress
from contextvars import Context
from itertools import islice
from typing import ClassVar, NoReturn
from uuid import uuid4

from turnstile.errors import Unavailable, Unsettled
from turnstile.sessions.stores import Change, Place, Store
from turnstile.sessions.stores.guard import ahead_of_the_queue
from turnstile.tasks import keep_running

_TICK = 0.25
_CHECKED_A_TICK = 64
_LONGEST_WATCH = 60.0


class Lease:
    """Lasts `ttl` seconds, and is renewed while it is held. An `essential` one can be had on a full store.

    Its `label` tells others something about the holder.
    """

    def __init__(
        self, store: Store, subject: str, ttl: float, *, essential: bool = False, label: bytes | None = None
    ) -> None:
        self.place: Place = (f"lease:{subject}", "holder")
        self._label = label
        self._store = store
        self._ttl = ttl
        self._essential = essential
        self.token = uuid4().bytes
        self._held = self._leaving = self._taken_back = False

    @property
    def proof(self) -> dict[Place, bytes | None]:
        """For a write to expect, so that it fails if the lease has passed to someone else."""
        return {self.place: self.token}

    @property
    def release(self) -> Change:
        return Change(self.place[0], clear=True)

    def leaving(self) -> Change:
        """Gives the lease up as part of a write, after which the holder calls `forget`.

        That write may land long before its answer comes. So from now on, a lease that is gone stays gone.
        """
        self._leaving = True
        return self.release

    @property
    def is_held(self) -> bool:
        return self._held

    @property
    def is_held_here(self) -> bool:
        """Whether anyone in this process has a lease on the subject, whatever the store says."""
        keeper = _Keeper.all.get(self._store)
        return keeper is not None and any(lease.place == self.place for lease in keeper.held)

    async def standing(self) -> dict[Place, bytes | None] | None:
        """A `proof` that also serves if the lease has lapsed. None if someone else has it."""
        (holder,) = await self._store.read([self.place])
        return {self.place: holder} if holder in (None, self.token) else None

    async def holder(self) -> tuple[bytes | None, bytes | None]:
        """The token and the label of whoever has it now."""
        token, label = await self._store.read([self.place, (self.place[0], "label")])
        return token, label

    async def relabel(self, label: bytes) -> None:
        self._label = label
        if self._held:
            with suppress(Unavailable), ahead_of_the_queue():
                await self._store.write([self._claiming(essential=True)], self.proof)

    async def take(self) -> bool:
        try:
            self._held = await self._claim(self._essential)
        except (Unsettled, asyncio.CancelledError):
            _Keeper.of(self._store).abandon(self)  # The write may land even so.
            raise
        if self._held:
            _Keeper.of(self._store).hold(self)
        return self._held

    async def give_up(self) -> None:
        if self._held:
            self.forget()
            try:
                await self._store.write([self.release], self.proof)
            except Unavailable:
                _Keeper.of(self._store).abandon(self)

    def forget(self) -> None:
        if self._held:
            keeper = _Keeper.of(self._store)
            if self._taken_back:  # Perhaps just after the write that gave it up.
                keeper.abandon(self)
            keeper.drop(self)
        self._held = False

    async def _claim(self, essential: bool) -> bool:
        return await self._store.write([self._claiming(essential)], {self.place: None})

    def _claiming(self, essential: bool) -> Change:
        put = {self.place[1]: self.token} | ({"label": self._label} if self._label else {})
        return Change(self.place[0], put=put, ttl=self._ttl, essential=essential)


class _Keeper:
    """Exists while it has a lease to look after."""

    all: ClassVar[dict[Store, "_Keeper"]] = {}

    @classmethod
    def of(cls, store: Store) -> "_Keeper":
        if store not in cls.all:
            cls.all[store] = cls(store)
        return cls.all[store]

    def __init__(self, store: Store) -> None:
        self.held: dict[Lease, float] = {}
        """When each is due for renewal. The one that was checked longest ago comes first."""
        self._abandoned: dict[Lease, float] = {}
        """Until when to watch for each."""
        self._store = store
        self._now = asyncio.get_running_loop().time
        self._task = asyncio.create_task(keep_running(self._keep), context=Context())

    def hold(self, lease: Lease) -> None:
        self.held[lease] = self._now() + lease._ttl / 3

    def abandon(self, lease: Lease) -> None:
        self._abandoned[lease] = self._now() + min(lease._ttl, _LONGEST_WATCH)

    def drop(self, lease: Lease) -> None:
        self.held.pop(lease, None)
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        if not (self.held or self._abandoned) and self.all.get(self._store) is self:
            del self.all[self._store]
            self._task.cancel()

    async def _keep(self) -> NoReturn:
        after_a_failure = False
        while True:
            await asyncio.sleep(min([_TICK, *(lease._ttl / 3 for lease in self.held)]))
            try:
                with ahead_of_the_queue():
                    await self._renew()
                    await self._check(len(self.held) if after_a_failure else _CHECKED_A_TICK)
                after_a_failure = False
            except Unavailable:
                after_a_failure = True
            self._abandoned = {lease: end for lease, end in self._abandoned.items() if end > self._now()}
            self._end_if_idle()

    async def _renew(self) -> None:
        """With no proof, so that one write serves all. It may prolong another's until `_check` sees that."""
        now = self._now()
        if due := [lease for lease, time in self.held.items() if time <= now]:
            await self._store.write([Change(lease.place[0], ttl=lease._ttl) for lease in due])
            self.held.update({lease: now + lease._ttl / 3 for lease in due if lease in self.held})

    async def _check(self, count: int) -> None:
        leases = [*islice(self.held, count), *self._abandoned]
        holders = await self._store.read([lease.place for lease in leases])
        for outcome in await asyncio.gather(*map(self._tend, leases, holders), return_exceptions=True):
            if outcome:
                raise outcome

    async def _tend(self, lease: Lease, holder: bytes | None) -> None:
        if lease in self.held:
            due = self.held.pop(lease)
            if holder in (None, lease.token):
                self.held[lease] = due
            if holder is None and not lease._leaving:
                lease._taken_back = True
                await lease._claim(essential=True)
        elif lease in self._abandoned and holder == lease.token:
            await self._store.write([lease.release], lease.proof)
            del self._abandoned[lease]
