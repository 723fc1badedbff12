"""Trajectories in the store. Each is one folder, so it expires, is copied and is deleted as a whole.

    trajectory:HASH    head         its id, when it was created, and how many turns and bytes it has
                       turn:N       how the Nth turn ended, its parent, and the length of its prompt
                       prompt:N     that turn's prompt ids, as a `Segment`
                       output:N     that turn's reply as an `Output`: its ids, logprobs and mask
                       note:N       that turn's note, if its client was given the whole reply
                       begun:TOKEN  an empty *ticket* for each request that has begun and is not yet recorded
                       full         an empty value, once a turn has been refused for the trajectory's size
                       owner

Turns are only ever added, each in one write that expects the previous `head`. So a process can keep the tree
in memory, and read only what other processes have added.

A request writes its ticket before anything is sampled for it, and holds a lease while it runs. The write of
its last turn removes the ticket. So whatever happens to the store or to the process, a request is either in
the tree or has a ticket. A ticket that is left without a lease shows that its request was *lost*.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from uuid import uuid4

from turnstile.errors import NotFound, OutcomeUnknown, Refusal, StoreFull, Unsettled
from turnstile.pacing import let_others_run
from turnstile.sessions.cache import Cache
from turnstile.sessions.codec import decode, encode, folder_of, new_id
from turnstile.sessions.leases import Lease
from turnstile.sessions.notebook import StoredNote
from turnstile.sessions.room import Room
from turnstile.sessions.segments import Segment
from turnstile.sessions.stores import Change, Place, Store
from turnstile.sessions.trajectories.tree import Node, Output, Parent, Sampling, Tree, TurnOutcome
from turnstile.sessions.writes import EDIT_TIME, Plan, Write, settle
from turnstile.settings import Settings

_PARTS = ("turn", "prompt", "output", "note")
_BATCH = 32
"""How many turns to read or decode at once, so that other requests run in between."""
_LONG_PROMPT = 4096
"""A prompt with more ids than this is compared with earlier ones in a thread, to keep the event loop free."""


@dataclass(frozen=True, slots=True)
class _TrajectoryHead:
    id: str
    created_at: int
    turns: int = 0
    size: int = 0

    def encode(self) -> bytes:
        return encode(asdict(self))

    @classmethod
    def decode(cls, stored: bytes | None) -> "_TrajectoryHead":
        if stored is None:
            raise NotFound("trajectory")
        return cls(**decode(stored))


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A trajectory at one moment, with the number of its requests that are `running` and that were `lost`."""

    head: _TrajectoryHead
    tree: Tree
    running: int = 0
    lost: int = 0


@dataclass(frozen=True, slots=True)
class Ticket:
    """The ticket of a request that has begun. The caller must give up the `lease` at the end."""

    name: str
    lease: Lease


class Trajectories:
    def __init__(self, store: Store, settings: Settings, cache: Cache, room: Room) -> None:
        self.store = store
        self.settings = settings
        self.cache = cache
        self.room = room

    async def create(self, owner: str) -> Snapshot:
        head = _TrajectoryHead(new_id("traj"), int(time.time()))
        folder, put = _folder(owner, head.id), {"head": head.encode(), "owner": owner.encode()}
        change = Change(folder, put=put, ttl=self.settings.store_ttl)
        await _settle(self.store, _fixed(Write([change], witness={(folder, "head"): put["head"]})))
        return Snapshot(head, Tree())

    async def open(self, owner: str, trajectory_id: str) -> "Trajectory":
        """The trajectory to add turns to, brought up to date with the store."""
        folder = _folder(owner, trajectory_id)
        known: Trajectory | None = self.cache.get(folder)
        if known:
            with suppress(NotFound):
                return await known.refresh()
            self.cache.pop(folder, None)
        fresh = await Trajectory(self, folder, owner).refresh()
        # Requests that arrive together must share one object, so that they share its lock.
        shared: Trajectory = self.cache.setdefault(folder, fresh)
        return shared if shared is fresh else await shared.refresh()

    async def read(self, owner: str, trajectory_id: str) -> Snapshot:
        """Read the whole trajectory as it was at one moment."""
        folder = _folder(owner, trajectory_id)
        values = await self.store.read_folder(folder)
        head, tree = _TrajectoryHead.decode(values.get("head")), Tree()
        tickets = [name for name in values if name.startswith("begun:")]
        lost = await self._lost(folder, tickets) if tickets else 0
        for number in range(head.turns):
            if number % _BATCH == 0:
                await let_others_run()
            tree.add(_decoded(values, number))
        return Snapshot(head, tree, len(tickets) - lost, lost)

    async def _lost(self, folder: str, tickets: list[str]) -> int:
        """Count the tickets that have no lease.

        A request may have ended since its ticket was read, so each such ticket is read again after its lease.
        """
        holders = await self.store.read([self.lease(ticket).place for ticket in tickets])
        unheld = [(folder, ticket) for ticket, holder in zip(tickets, holders, strict=True) if holder is None]
        return sum(value is not None for value in await self.store.read(unheld)) if unheld else 0

    async def delete(self, owner: str, trajectory_id: str) -> None:
        """Delete a trajectory. A turn that is running finishes, but is not kept."""
        folder = _folder(owner, trajectory_id)
        self.cache.pop(folder, None)
        _TrajectoryHead.decode(*await self.store.read([(folder, "head")]))
        await settle(
            self.store, _fixed(Write([Change(folder, clear=True)], witness={(folder, "head"): None}))
        )
        self.cache.pop(folder, None)

    def lease(self, ticket: str) -> Lease:
        return Lease(self.store, ticket, self.settings.lock_time)


class Trajectory:
    """A trajectory that turns are being added to. Once it has been deleted, its methods raise `NotFound`."""

    def __init__(self, trajectories: Trajectories, folder: str, owner: str) -> None:
        self.tree = Tree()
        self._trajectories = trajectories
        self._store = trajectories.store
        self._settings = trajectories.settings
        self._folder = folder
        self._exists = {(folder, "owner"): owner.encode()}
        self._head = _TrajectoryHead("", 0)
        self._last: bytes | None = None
        """The stored value of the tree's last turn."""
        self._is_full = False
        self._adding = asyncio.Lock()
        """Adds this process's turns one at a time, which only saves retries.

        It is the expectation on `head` that keeps concurrent writes correct.
        """

    @property
    def footprint(self) -> int:
        return self.tree.footprint

    async def refresh(self) -> "Trajectory":
        count, last = len(self.tree.nodes), self._last
        found = await self._read("head", "full", f"turn:{count - 1}")
        head = _TrajectoryHead.decode(found.get("head"))
        if found.get(f"turn:{count - 1}") != last:
            # The trajectory was deleted, and then an older copy of it was imported.
            raise NotFound("trajectory")
        for start in range(count, head.turns, _BATCH):
            numbers = range(start, min(start + _BATCH, head.turns))
            values = await self._read(*(f"{part}:{number}" for number in numbers for part in _PARTS))
            for number in numbers:
                self._take(values, number)
        self._is_full = "full" in found
        self._grown_to(head)
        return self

    async def _read(self, *names: str) -> dict[str, bytes]:
        values = await self._store.read([(self._folder, name) for name in names])
        return {name: value for name, value in zip(names, values, strict=True) if value is not None}

    def _take(self, values: Mapping[str, bytes], number: int) -> None:
        if number == len(self.tree.nodes):  # Otherwise a concurrent request has already added this turn.
            self.tree.add(_decoded(values, number))
            self._last = values[f"turn:{number}"]

    def _grown_to(self, head: _TrajectoryHead) -> None:
        if head.turns >= self._head.turns:
            self._head = head
        if self._trajectories.cache.get(self._folder) is self:
            self._trajectories.cache[self._folder] = self  # Makes the cache measure its size again.

    # A request

    async def begin(self) -> Ticket:
        """Write a request's ticket. If the store or trajectory is full, fail now, not after the reply."""
        if self._is_full:
            raise self._too_large()
        if self._trajectories.room.was_full:
            await self._trajectories.room.check()
        name = f"begun:{uuid4().hex}"
        ticket = Ticket(name, self._trajectories.lease(name))
        await ticket.lease.take()
        try:
            change = Change(self._folder, put={name: b""}, ttl=self._settings.store_ttl)
            await self._change(change, {(self._folder, name): b""})
        except BaseException:
            await ticket.lease.give_up()
            raise
        return ticket

    async def add(self, sampling: Sampling, ending: Ticket | None) -> None:
        """Add a turn. If it is the last turn of its request, `ending` is that request's ticket."""
        try:
            async with asyncio.timeout(self._settings.commit_time + EDIT_TIME):
                await self._adding.acquire()
        except TimeoutError:
            raise Unsettled() from None
        try:
            await self._add(sampling, ending)
        except StoreFull:
            self._trajectories.room.was_full = True
            raise
        finally:
            self._adding.release()

    async def _add(self, sampling: Sampling, ending: Ticket | None) -> None:
        put: dict[str, bytes] = {}

        async def plan(outdated: bool) -> Write:
            nonlocal put
            if outdated:
                await self.refresh()
            if len(sampling.prompt) > _LONG_PROMPT:
                node = await asyncio.to_thread(self.tree.node_for, sampling)
            else:
                node = self.tree.node_for(sampling)
            head = self._head
            put = _encoded(node, head.turns)
            size = head.size + sum(map(len, put.values()))
            if size > self._settings.max_conversation_size:
                await self._change(Change(self._folder, put={"full": b""}), {(self._folder, "full"): b""})
                raise self._too_large()
            put["head"] = replace(head, turns=head.turns + 1, size=size).encode()
            remove, witness = [ending.name] if ending else [], f"turn:{head.turns}"
            change = Change(
                self._folder, remove=remove, put=put, ttl=self._settings.store_ttl, essential=True
            )
            return Write(
                [change, *([ending.lease.leaving()] if ending else [])],
                {(self._folder, "head"): head.encode()},
                {(self._folder, witness): put[witness]},
            )

        # Generating the reply again would be costly, so keep trying for a while if the store is down.
        await _settle(self._store, plan, self._settings.commit_time, insist=True)
        head = _TrajectoryHead.decode(put["head"])
        self._take(put, head.turns - 1)
        self._grown_to(head)
        if ending:
            ending.lease.forget()

    async def end(self, ticket: Ticket) -> None:
        """Remove the ticket of a request that has no more turns to add."""
        await self._change(Change(self._folder, remove=[ticket.name]), {(self._folder, ticket.name): None})

    async def _change(self, change: Change, witness: Mapping[Place, bytes | None]) -> None:
        async def plan(outdated: bool) -> Write:
            if outdated:
                raise NotFound("trajectory")
            return Write([change], self._exists, witness)

        await _settle(self._store, plan)

    def _too_large(self) -> Refusal:
        limit = self._settings.max_conversation_size
        return Refusal(f"The trajectory would pass this server's limit of {limit:d} bytes; start a new one.")


def _folder(owner: str, trajectory_id: str) -> str:
    return folder_of("trajectory", owner, trajectory_id)


def _encoded(node: Node, number: int) -> dict[str, bytes]:
    parent = node.parent and asdict(node.parent)
    # This value is the write's witness. Two turns can be identical, so a random token makes it unique.
    turn = {"outcome": asdict(node.outcome), "parent": parent, "start": node.start, "token": uuid4().hex}
    note = node.note.encode() if node.note else None
    parts = encode(turn), node.prompt.encode(), node.output.encode(), note
    return {f"{part}:{number}": value for part, value in zip(_PARTS, parts, strict=True) if value is not None}


def _decoded(values: Mapping[str, bytes], number: int) -> Node:
    if f"turn:{number}" not in values:  # The trajectory was deleted between two reads.
        raise NotFound("trajectory")
    turn, note = decode(values[f"turn:{number}"]), values.get(f"note:{number}")
    return Node(
        TurnOutcome(**turn["outcome"]),
        turn["parent"] and Parent(**turn["parent"]),
        turn["start"],
        Segment.decode(values[f"prompt:{number}"]),
        Output.decode(values[f"output:{number}"]),
        StoredNote.decode(note) if note else None,
    )


def _fixed(write: Write) -> Plan:
    async def plan(outdated: bool) -> Write:
        return write

    return plan


async def _settle(store: Store, plan: Plan, seconds: float = EDIT_TIME, *, insist: bool = False) -> None:
    """Like `settle`, but lets the client resend after a write in doubt. At worst the tree gains a branch."""
    try:
        await settle(store, plan, seconds, insist=insist)
    except OutcomeUnknown as error:
        raise Unsettled() from error
