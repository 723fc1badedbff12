"""A lease: a lock in the store that expires if the process that holds it dies.

    lease:SUBJECT    holder    the holder's random token
                     label     optional: what the holder wants others to know (see `hangups`)

The subject is what is locked, most often the name of another folder.

One task, the *keeper*, looks after all of a process's leases on a store. Its calls skip the queue in which
requests wait for a connection. It has three jobs:

- Renew the leases that are held.
- Take back a lease that expired while it was held, as during an outage, unless someone else has taken it.
- Clear *abandoned* leases: those that nobody here holds, but that a failed write may have left in the store.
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
_CHECKED_PER_TICK = 64
_LONGEST_WATCH = 60.0


class Lease:
    """A lease on `subject`. It lasts `ttl` seconds, and is renewed for as long as it is held.

    An `essential` lease can be taken even on a full store. Others can read its `label` with `holder`.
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
        """What a write should expect, so that it fails unless we still hold the lease."""
        return {self.place: self.token}

    @property
    def release(self) -> Change:
        return Change(self.place[0], clear=True)

    def leaving(self) -> Change:
        """The change that gives up the lease as part of a larger write. Call `forget` after that write.

        The write may be applied long before its answer arrives, and the keeper could mistake the missing
        lease for an expired one. So from now on, the keeper does not take this lease back.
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

    async def current_proof(self) -> dict[Place, bytes | None] | None:
        """Like `proof`, but also valid if the lease has expired. None if someone else holds the lease."""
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
            _Keeper.of(self._store).abandon(self)  # The write may be applied despite the error.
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
        """Stop holding the lease without writing to the store, as after a write that included `leaving`."""
        if self._held:
            keeper = _Keeper.of(self._store)
            if self._taken_back:
                # The keeper may have taken the lease back just after the write that gave it up, so have it
                # check.
                keeper.abandon(self)
            keeper.drop(self)
        self._held = False

    async def _claim(self, essential: bool) -> bool:
        return await self._store.write([self._claiming(essential)], {self.place: None})

    def _claiming(self, essential: bool) -> Change:
        put = {self.place[1]: self.token} | ({"label": self._label} if self._label else {})
        return Change(self.place[0], put=put, ttl=self._ttl, essential=essential)


class _Keeper:
    """Looks after one process's leases on one store. It exists only while there are any."""

    all: ClassVar[dict[Store, "_Keeper"]] = {}

    @classmethod
    def of(cls, store: Store) -> "_Keeper":
        if store not in cls.all:
            cls.all[store] = cls(store)
        return cls.all[store]

    def __init__(self, store: Store) -> None:
        self.held: dict[Lease, float] = {}
        """When each lease is due for renewal. The one that was checked longest ago comes first."""
        self._abandoned: dict[Lease, float] = {}
        """For each abandoned lease, when to stop looking for it in the store."""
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
                    await self._check(len(self.held) if after_a_failure else _CHECKED_PER_TICK)
                after_a_failure = False
            except Unavailable:
                after_a_failure = True
            self._abandoned = {lease: end for lease, end in self._abandoned.items() if end > self._now()}
            self._end_if_idle()

    async def _renew(self) -> None:
        """Renew the leases that are due.

        The write expects no `proof`, so that one write can renew them all. If a lease has passed to another
        process, this prolongs the new holder's lease, until `_check` notices the change.
        """
        now = self._now()
        if due := [lease for lease, time in self.held.items() if time <= now]:
            await self._store.write([Change(lease.place[0], ttl=lease._ttl) for lease in due])
            self.held.update({lease: now + lease._ttl / 3 for lease in due if lease in self.held})

    async def _check(self, count: int) -> None:
        leases = [*islice(self.held, count), *self._abandoned]
        holders = await self._store.read([lease.place for lease in leases])
        for outcome in await asyncio.gather(*map(self._reconcile, leases, holders), return_exceptions=True):
            if outcome:
                raise outcome

    async def _reconcile(self, lease: Lease, holder: bytes | None) -> None:
        """Act on a lease's stored `holder`: stop renewing the lease, take it back, or clear it."""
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
