"""Following a chain of responses without reading all of it on every turn.

The responses that descend from one first response, or from one conversation, are a *family*. It has a folder:

    edition    a random value
    ids:V      the ids of a response, if they spell out more than its own turn
    prompt:V   the same for its `input_messages`
    owner

Deleting a member clears that folder of all but what its ancestors put there. So nothing that spells out the
deleted turn is left, and every process sees from the edition that what it has cached is out of date.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from uuid import uuid4

from turnstile.errors import StoreFull
from turnstile.sessions.cache import Cache
from turnstile.sessions.codec import decode, folder_of, new_id
from turnstile.sessions.renewal import is_fresh, renew, with_margin
from turnstile.sessions.stores import Change, Store
from turnstile.sessions.writes import Write

Member = tuple[str, str]
"""A response's folder and version."""

_BATCH = 256


@dataclass(frozen=True, slots=True)
class Link:
    ancestors: Sequence[Sequence[str]] = ()
    """The folder and version of each, nearest first."""
    conversation: tuple[str, int] | None = None
    """The conversation that the chain began in, and how many of its entries came first."""
    inputs: int = 0
    """How many of the turn's items were its input."""
    version: str = field(default_factory=lambda: new_id("v"))

    @property
    def follows_others(self) -> bool:
        return bool(self.ancestors or self.conversation)


@dataclass(frozen=True, slots=True)
class Lineage:
    members: Iterator[Member]
    """A response and its living ancestors, nearest first."""
    family: str
    edition: bytes | None
    """None if the store had no room for one."""
    reading: object
    """Stays the same for as long as this process has seen the family only grow."""


@dataclass(frozen=True, slots=True)
class _Visited:
    member: Member
    link: Link
    stored: bytes | None
    """The link, or None for the gap that a deleted response has left."""
    family: bytes | None


@dataclass(slots=True)
class _Tree:
    """What a process knows of a family, all of which it has renewed."""

    edition: bytes | None
    read_at: float = field(default_factory=time.monotonic)
    parents: dict[Member, Member | None] = field(default_factory=dict)
    reading: object = field(default_factory=object)

    def line(self, member: Member | None) -> Iterator[Member]:
        while member:
            yield member
            member = self.parents[member]

    @property
    def footprint(self) -> int:
        return 600 * (len(self.parents) + 1)


def family_of(owner: str, first: Link) -> str:
    """The family that a response with no ancestors belongs to."""
    return folder_of("family", owner, first.conversation[0] if first.conversation else first.version)


class Families:
    def __init__(self, store: Store, cache: Cache, ttl: float) -> None:
        self._store = store
        self._cache = cache
        self._ttl = ttl

    async def lineage(self, owner: str, folder: str, link: Link, family: str | None) -> Lineage:
        """Reads and renews the ancestors that this process has not seen lately."""
        recent = [(folder, link.version), *_ancestors(link)]
        family = family or await self._adoptive_family(owner, recent, link)
        while True:
            tree = await self._current_tree(owner, family, recent)
            visited, joined = await self._walk(recent, tree.parents)
            try:
                if await self._enrol(visited, family):
                    break
            except StoreFull:
                tree = _Tree(None, parents=dict(tree.parents))
                break
        living = [one.member for one in visited if one.stored]
        tree.parents.update(zip(living, [*living[1:], joined], strict=False))
        if tree.edition:
            self._cache[family] = tree
        return Lineage(tree.line(living[0] if living else joined), family, tree.edition, tree.reading)

    async def without(self, owner: str, family: str, link: Link) -> Write:
        """What becomes of the family's folder when the response with this link is deleted."""
        values, kept = await self._store.read_folder(family), {}
        if values.keys() - {"edition", "owner"}:
            ancestors = {one.link.version for one in (await self._walk(_ancestors(link)))[0]}
            kept = {name: value for name, value in values.items() if name.partition(":")[2] in ancestors}
        put = {**kept, "owner": owner.encode()} if kept else {}
        change = Change(family, clear=True, put=put, ttl=with_margin(self._ttl), essential=True)
        return Write([change], {(family, name): value for name, value in kept.items()})

    async def _current_tree(self, owner: str, family: str, recent: Sequence[Member]) -> _Tree:
        """The cached tree if it still holds, and otherwise an empty one.

        It begins an edition if there is none, or if one of the last few members has gone without ending it:
        the first release deletes in that way, and a failover may lose one.
        """
        tree: _Tree = self._cache.get(family) or _Tree(None)
        known = [(member[0], "family") for member in recent if member in tree.parents]
        edition, *there = await self._store.read([(family, "edition"), *known])
        if edition and edition == tree.edition and all(there) and is_fresh(tree.read_at, self._ttl):
            return tree
        with suppress(StoreFull):
            while edition is None or (edition == tree.edition and not all(there)):
                new, ttl = uuid4().bytes, with_margin(self._ttl)
                put = {"edition": new, "owner": owner.encode()}
                change = Change(family, clear=bool(edition), put=put, ttl=ttl, essential=True)
                if await self._store.write([change], {(family, "edition"): edition}):
                    return _Tree(new)
                (edition,) = await self._store.read([(family, "edition")])
            return _Tree(edition)
        return _Tree(None)

    async def _walk(
        self, wanted: Sequence[Member], known: Collection[Member] = ()
    ) -> tuple[list[_Visited], Member | None]:
        """Go back until the chain ends or comes to a `known` member, which is returned too."""
        visited: list[_Visited] = []
        while wanted:
            unknown = list(takewhile(lambda member: member not in known, wanted))
            places = [(folder, name) for folder, _ in unknown for name in ("link", "gap", "family")]
            values = iter(await self._store.read(places) if places else ())
            batch = [
                _Visited(member, link, stored, family)
                for member, stored, gap, family in zip(unknown, values, values, values, strict=True)
                if (value := stored or gap) and (link := Link(**decode(value))).version == member[1]
            ]
            visited += batch
            if len(unknown) < len(wanted):
                return visited, wanted[len(unknown)]
            wanted = _beyond(batch) if batch else ()
        return visited, None

    async def _adoptive_family(self, owner: str, recent: Sequence[Member], link: Link) -> str:
        """For a response that the first release stored, which names none."""
        visited, _ = await self._walk(recent)
        named = (one.family.decode() for one in visited if one.family)
        return next(named, None) or family_of(owner, visited[-1].link if visited else link)

    async def _enrol(self, visited: Sequence[_Visited], family: str) -> bool:
        """Renew these, and name their family in any that lack it. False if one has been deleted meanwhile."""
        if visited:
            await renew(self._store, [family, *(one.member[0] for one in visited)], self._ttl)
        strangers = [one for one in visited if one.stored and not one.family]
        for start in range(0, len(strangers), _BATCH):
            batch = strangers[start : start + _BATCH]
            changes = [
                Change(one.member[0], put={"family": family.encode()}, essential=True) for one in batch
            ]
            if not await self._store.write(changes, {(one.member[0], "link"): one.stored for one in batch}):
                return False
        return True


def _beyond(batch: Sequence[_Visited]) -> list[Member]:
    """The ancestors of the last. The first release left no gaps, but its later links pass over the holes."""
    last = batch[-1].member
    lines = ([one.member, *_ancestors(one.link)] for one in reversed(batch))
    return list(dict.fromkeys(at for line in lines if last in line for at in line[line.index(last) + 1 :]))


def _ancestors(link: Link) -> list[Member]:
    return [(folder, version) for folder, version in link.ancestors]
