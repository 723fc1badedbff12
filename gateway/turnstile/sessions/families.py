"""Following a chain of responses without reading all of it on every turn.

The responses that descend from one first response, or from one conversation, are a *family*. Each family has
a folder, `family:HASH`, in which V is the version of a member (see `responses`):

    edition    a random value, which is replaced after any member has been deleted
    ids:V      that member's token ids, if they contain earlier turns as well as its own
    prompt:V   that member's `input_messages`, if they contain earlier turns
    owner

Deleting a member clears this folder, except for the values of that member's ancestors, which cannot contain
its turn. So no copy of the deleted turn is left. The edition is cleared too, which tells every process that
what it has cached of the family is out of date.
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
    """Which turns came before a response. It is stored as `link` in the response's folder."""

    ancestors: Sequence[Sequence[str]] = ()
    """The folder and version of each of the nearest ancestors, starting with the parent."""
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
    """A response's place in its family."""

    members: Iterator[Member]
    """The response and those of its ancestors that still exist, nearest first."""
    family: str
    edition: bytes | None
    """The family's edition, or None if the store had no room to write one."""
    epoch: object
    """The same object for as long as this process has seen no member of the family deleted."""


@dataclass(frozen=True, slots=True)
class _Visited:
    member: Member
    link: Link
    stored: bytes | None
    """The encoded link, or None if the response has been deleted and only its `gap` is left."""
    family: bytes | None


@dataclass(slots=True)
class _Tree:
    """The members of a family that this process has read, each with its parent. It has renewed them all."""

    edition: bytes | None
    read_at: float = field(default_factory=time.monotonic)
    parents: dict[Member, Member | None] = field(default_factory=dict)
    epoch: object = field(default_factory=object)

    def ancestry(self, member: Member | None) -> Iterator[Member]:
        while member:
            yield member
            member = self.parents[member]

    @property
    def footprint(self) -> int:
        return 600 * (len(self.parents) + 1)


def family_of(owner: str, first: Link) -> str:
    """The folder of the family of a response that has no ancestors, given its link."""
    return folder_of("family", owner, first.conversation[0] if first.conversation else first.version)


class Families:
    def __init__(self, store: Store, cache: Cache, ttl: float) -> None:
        self._store = store
        self._cache = cache
        self._ttl = ttl

    async def lineage(self, owner: str, folder: str, link: Link, family: str | None) -> Lineage:
        """Find a response's ancestors, reading and renewing any that this process has not seen lately."""
        recent = [(folder, link.version), *_ancestors(link)]
        family = family or await self._infer_family(owner, recent, link)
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
        return Lineage(tree.ancestry(living[0] if living else joined), family, tree.edition, tree.epoch)

    async def without(self, owner: str, family: str, link: Link) -> Write:
        """The write that clears the family's folder when the response with this `link` is deleted."""
        values, kept = await self._store.read_folder(family), {}
        if values.keys() - {"edition", "owner"}:
            ancestors = {one.link.version for one in (await self._walk(_ancestors(link)))[0]}
            kept = {name: value for name, value in values.items() if name.partition(":")[2] in ancestors}
        put = {**kept, "owner": owner.encode()} if kept else {}
        change = Change(family, clear=True, put=put, ttl=with_margin(self._ttl), essential=True)
        return Write([change], {(family, name): value for name, value in kept.items()})

    async def _current_tree(self, owner: str, family: str, recent: Sequence[Member]) -> _Tree:
        """The cached tree if it is still valid, and otherwise an empty one.

        This starts a new edition if the family has none. It also does so if one of the `recent` members has
        vanished although the edition is unchanged. That happens when the first release, which knows no
        families, deletes a response, and when a failover loses one.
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
        """Read the `wanted` members and then their ancestors, until the chain ends or reaches a `known` one.

        Returns the members that were read, and the known member, if one was reached.
        """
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
            wanted = _ancestors_beyond(batch) if batch else ()
        return visited, None

    async def _infer_family(self, owner: str, recent: Sequence[Member], link: Link) -> str:
        """Find the family of a response that the first release stored, and that therefore names none."""
        visited, _ = await self._walk(recent)
        named = (one.family.decode() for one in visited if one.family)
        return next(named, None) or family_of(owner, visited[-1].link if visited else link)

    async def _enrol(self, visited: Sequence[_Visited], family: str) -> bool:
        """Renew the `visited` members, and write the family's name into any that lack it.

        Returns False if one of those has been deleted meanwhile.
        """
        if visited:
            await renew(self._store, [family, *(one.member[0] for one in visited)], self._ttl)
        without_family = [one for one in visited if one.stored and not one.family]
        for start in range(0, len(without_family), _BATCH):
            batch = without_family[start : start + _BATCH]
            changes = [
                Change(one.member[0], put={"family": family.encode()}, essential=True) for one in batch
            ]
            if not await self._store.write(changes, {(one.member[0], "link"): one.stored for one in batch}):
                return False
        return True


def _ancestors_beyond(batch: Sequence[_Visited]) -> list[Member]:
    """The next members to read: the ancestors of the last one in `batch`.

    When the first release deleted a response, it left no `gap`, so one link may lead only to missing
    responses. But the links that it wrote later skip those, so every link in the batch is consulted.
    """
    last = batch[-1].member
    lines = ([one.member, *_ancestors(one.link)] for one in reversed(batch))
    return list(dict.fromkeys(at for line in lines if last in line for at in line[line.index(last) + 1 :]))


def _ancestors(link: Link) -> list[Member]:
    return [(folder, version) for folder, version in link.ancestors]
