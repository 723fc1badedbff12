"""Conversations. Each is one folder, `conversation:HASH`:

    head         a `Head`: the API object's fields, the number of entries, their size, and the edition
    turn:N       the Nth entry, from 0: the items that one turn or one API call added (see `entries`)
    note:N       that turn's note, if it has one (see `notebook`)
    ids:N        that turn's token ids, if the note has any (see `segments`)
    background   the folders of its background responses that are running or have failed

Entries are only appended, except when an item is deleted, and a deletion gives the conversation a new
*edition*. So while the edition stays the same, a process that has cached a conversation reads only the new
entries. It also reads the last cached entry again, because a failover of the store may have lost that write.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from http import HTTPStatus
from typing import Any

from turnstile.errors import NotFound, Refusal
from turnstile.sessions.cache import Cache
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.deletion import deletion_of, responses_of
from turnstile.sessions.entries import CACHE_SIZE, Entry, check_size
from turnstile.sessions.families import Link, family_of
from turnstile.sessions.forks import copied, entries_before
from turnstile.sessions.hangups import BEFORE_A_READ, BEFORE_A_REFUSAL, wait_for_kept_turn
from turnstile.sessions.holders import held
from turnstile.sessions.items import Item
from turnstile.sessions.leases import Lease
from turnstile.sessions.listing import Listing, Position, conversation_folder, new_position, position_in
from turnstile.sessions.renewal import with_margin
from turnstile.sessions.repeats import Claim, Result, without_result
from turnstile.sessions.stores import Change, Store
from turnstile.sessions.writes import Overtaken, Write, settle
from turnstile.settings import Settings

# A client that hangs up and retries at once may find its first request's lock, so try a few times.
_LOCK_TRIES, _LOCK_PAUSE = 5, 0.03
_BATCH = 64
"""How many entries to read at once, so that other requests run in between."""


@dataclass(frozen=True, slots=True)
class Head:
    """A conversation's summary. Add no field, because the first release could not read the head then."""

    id: str
    created_at: int
    metadata: Mapping[str, str]
    entries: int = 0
    size: int = 0
    edition: int = 0

    @property
    def public(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "conversation",
            "created_at": self.created_at,
            "metadata": self.metadata,
        }

    @property
    def position(self) -> Position:
        return Position(self.created_at, self.id)


@dataclass(frozen=True, slots=True)
class Conversation:
    """A conversation as it was when it was loaded."""

    folder: str
    head: Head
    entries: Sequence[Entry]
    owner: str = ""
    stored: bytes | None = None
    """The head as it is stored, so that a write can expect it to be unchanged."""
    last: int = 0
    """A hash of the last entry. Items have random ids, so if this entry is the same, all of them are."""
    epoch: object = field(default_factory=object)
    """Part of the key of cached token ids. It is a new object whenever a cached entry may have changed."""

    @property
    def footprint(self) -> int:
        return 1024 + 8 * len(self.stored or b"") + sum(8 + entry.footprint for entry in self.entries)

    def has_the_entries_of(self, other: "Conversation") -> bool:
        ours, theirs = ((one.head.edition, one.head.entries, one.last) for one in (self, other))
        return ours == theirs

    @property
    def responses(self) -> list[str]:
        """The folders of the responses that were stored with its turns."""
        return [entry.response for entry in self.entries if entry.response]

    @property
    def family(self) -> str:
        """The folder of the family of its responses, and of the chains that began in it."""
        return family_of(self.owner, Link(conversation=(self.head.id, 0)))


class Conversations:
    def __init__(self, store: Store, settings: Settings, cache: Cache | None = None) -> None:
        self._store = store
        self._settings = settings
        self._ttl = settings.store_ttl
        self._cache = Cache(CACHE_SIZE) if cache is None else cache
        self._listing = Listing(store, self._ttl)

    # Reading

    async def head(self, owner: str, conversation_id: str) -> Head:
        return (await self._read_head(conversation_folder(owner, conversation_id)))[0]

    async def load(self, owner: str, conversation_id: str) -> Conversation:
        folder = conversation_folder(owner, conversation_id)
        cached: Conversation | None = self._cache.get(folder)
        places = [(folder, "head"), *([(folder, f"turn:{len(cached.entries) - 1}")] if cached else ())]
        stored, *last = await self._store.read(places)
        head = self._parsed_head(folder, stored)
        if not (cached and cached.head.edition == head.edition and cached.last == hash(*last)):
            cached = Conversation(folder, head, (), owner)
        entries, last_hash = list(cached.entries), cached.last
        for start in range(len(entries), head.entries, _BATCH):
            numbers = range(start, min(start + _BATCH, head.entries))
            values = await self._store.read(
                [(folder, f"{kind}:{n}") for n in numbers for kind in ("turn", "note")]
            )
            if None in values[::2]:
                # This raises if the conversation has just been deleted. Otherwise a failover lost the entry,
                # which then counts as empty.
                await self._read_head(folder)
            turns = [turn or Entry.encode([]) for turn in values[::2]]
            entries += map(Entry.decode, turns, values[1::2])
            last_hash = hash(values[-2])
        self._cache[folder] = found = replace(
            cached, head=head, entries=entries, stored=stored, last=last_hash
        )
        return found

    async def page(self, owner: str, after: str | None, count: int, *, newest_first: bool) -> list[Head]:
        """Up to `count` of the owner's conversations, from the one that follows `after`."""
        try:
            start = (
                None
                if after is None
                else position_in(owner, after) or (await self.head(owner, after)).position
            )
        except NotFound:
            raise NotFound("conversation", "after") from None
        heads: list[Head] = []
        async with aclosing(self._listing.walk(owner, start, newest_first=newest_first)) as hours:
            async for positions in hours:
                for first in range(0, len(positions), 2 * _BATCH):
                    folders = [
                        conversation_folder(owner, at.id) for at in positions[first : first + 2 * _BATCH]
                    ]
                    values = await self._store.read([(folder, "head") for folder in folders])
                    heads += [Head(**decode(value)) for value in values if value]
                    if len(heads) >= count:
                        return heads[:count]
        return heads

    async def _read_head(self, folder: str) -> tuple[Head, bytes | None]:
        (stored,) = await self._store.read([(folder, "head")])
        return self._parsed_head(folder, stored), stored

    def _parsed_head(self, folder: str, stored: bytes | None) -> Head:
        if stored is None:
            self._cache.pop(folder, None)
            raise NotFound("conversation", "conversation")
        return Head(**decode(stored))

    # The conversation as a whole

    async def create(
        self, owner: str, metadata: Mapping[str, str], items: Sequence[Item], claim: Claim | None = None
    ) -> Head:
        position = new_position(owner)
        entry = Entry.encode(held(items, position.id), repeat=claim.folder if claim else None)
        check_size(len(entry), self._settings, "items")
        return await self._begin(owner, position, metadata, {"turn:0": entry}, claim)

    async def fork(
        self,
        owner: str,
        conversation_id: str,
        before: str | None,
        metadata: Mapping[str, str] | None = None,
        claim: Claim | None = None,
    ) -> Head:
        """Copy the items that precede `before` into a new conversation. The source needs no lock for this."""
        await self.wait_for_kept_turn(owner, conversation_id)
        source, position = await self.load(owner, conversation_id), new_position(owner)
        folder = conversation_folder(owner, position.id)
        entries = entries_before(source.entries, before)
        values = await copied(self._store, entries, source.folder, folder, claim.folder if claim else None)
        metadata = source.head.metadata if metadata is None else metadata
        return await self._begin(owner, position, metadata, values, claim)

    async def _begin(
        self,
        owner: str,
        position: Position,
        metadata: Mapping[str, str],
        values: Mapping[str, bytes],
        claim: Claim | None,
    ) -> Head:
        entries, size = sum(name.startswith("turn:") for name in values), sum(map(len, values.values()))
        head = Head(position.id, position.created_at, metadata, entries, size)
        folder = conversation_folder(owner, head.id)
        change = Change(folder, put={"head": encode(asdict(head)), **values}, ttl=self._ttl)
        write = Write(
            [change, *self._listing.adding(owner, position)],
            {(folder, "head"): None},
            {(folder, "turn:0"): values["turn:0"]},
        )

        async def plan(outdated: bool) -> Write:
            return write + await claim.recording({"body": head.public}, outdated) if claim else write

        await settle(self._store, plan)
        return head

    async def update(self, owner: str, conversation_id: str, metadata: Mapping[str, str]) -> Head:
        folder = conversation_folder(owner, conversation_id)
        heads: list[Head] = []

        async def plan(outdated: bool) -> Write:
            head, stored = await self._read_head(folder)
            heads.append(replace(head, metadata=metadata))
            return self._changing(owner, Change(folder), heads[-1], stored)

        await settle(self._store, plan)
        return heads[-1]

    async def delete(self, owner: str, conversation_id: str) -> None:
        """Delete the conversation and its responses. A turn that is running finishes, but is not kept."""
        folder = conversation_folder(owner, conversation_id)

        async def plan(outdated: bool) -> Write:
            conversation = await self.load(owner, conversation_id)
            (background,) = await self._store.read([(folder, "background")])
            running = decode(background or b"[]")
            responses = await responses_of(conversation_id, [*conversation.responses, *running], self._store)
            changes = [
                *(Change(gone, clear=True) for gone in (folder, conversation.family, *responses)),
                *(without_result(entry.repeat) for entry in conversation.entries if entry.repeat),
                self._listing.removing(owner, conversation.head.position),
            ]
            expect = {(folder, "head"): conversation.stored, (folder, "background"): background}
            return Write(changes, expect, {(folder, "head"): None})

        await settle(self._store, plan)
        self._cache.pop(folder, None)

    def renewing(self, conversation: Conversation) -> list[Change]:
        """The changes that renew a conversation, which must live as long as any chain that began in it."""
        listed = self._listing.renewing(conversation.owner, conversation.head.position)
        return [Change(conversation.folder, ttl=with_margin(self._ttl)), *listed]

    # Its entries

    async def wait_for_kept_turn(self, owner: str, conversation_id: str) -> None:
        """Call this before reading without the lock: the client may have just hung up on a kept turn."""
        lease = Lease(self._store, conversation_folder(owner, conversation_id), self._settings.lock_time)
        await wait_for_kept_turn(lease, BEFORE_A_READ, self._settings.commit_time)

    async def lock(
        self, owner: str, conversation_id: str, *, to_delete: bool = False, label: bytes | None = None
    ) -> Lease:
        """Take the right to change the items, or refuse with a 409.

        The caller must give up the lease, unless a write such as `appending` has done so. With `to_delete`,
        the lock can be taken even on a full store.
        """
        folder = conversation_folder(owner, conversation_id)
        lease = Lease(self._store, folder, self._settings.lock_time, essential=to_delete, label=label)
        for _ in range(_LOCK_TRIES):
            if await lease.take():
                return lease
            await asyncio.sleep(_LOCK_PAUSE)
        await wait_for_kept_turn(lease, BEFORE_A_REFUSAL, self._settings.commit_time)
        if await lease.take():
            return lease
        raise Refusal(
            "Another turn is running on this conversation.",
            "conversation",
            HTTPStatus.CONFLICT,
            code="conversation_locked",
        )

    async def appending(
        self,
        conversation: Conversation,
        lease: Lease,
        entry: bytes,
        notes: Mapping[str, bytes],
        outdated: bool,
        copies: int = 0,
    ) -> Write:
        """The write that adds an entry and gives up the lease. `copies` must equal the entry's own."""
        head, name = conversation.head, f"turn:{conversation.head.entries}"
        size = head.size + len(entry) + copies + sum(map(len, notes.values()))
        change = Change(conversation.folder, put={name: entry, **notes})
        write = await self._locked(conversation, lease, change, outdated, entries=head.entries + 1, size=size)
        return replace(write, witness={(conversation.folder, name): entry})

    async def append(
        self,
        conversation: Conversation,
        lease: Lease,
        entry: bytes,
        notes: Mapping[str, bytes],
        *also: Change,
    ) -> None:
        """Add an entry, make the other changes and give up the lease, in one write.

        Turnstile itself now uses `appending`. This stays because it was released.
        """

        async def plan(outdated: bool) -> Write:
            return await self.appending(conversation, lease, entry, notes, outdated) + Write(also)

        await settle(self._store, plan)
        lease.forget()

    async def add_items(
        self,
        owner: str,
        conversation_id: str,
        items: Sequence[Item],
        recorded: tuple[Claim, Result] | None = None,
    ) -> None:
        async with self._editing(owner, conversation_id) as (conversation, lease):
            copies = len(encode(recorded[1])) if recorded else 0
            entry = Entry.encode(items, repeat=recorded[0].folder if recorded else None, copies=copies)
            check_size(conversation.head.size + len(entry), self._settings, "items")

            async def plan(outdated: bool) -> Write:
                write = await self.appending(conversation, lease, entry, {}, outdated, copies)
                return write + await recorded[0].recording(recorded[1], outdated) if recorded else write

            await settle(self._store, plan)
            lease.forget()

    async def delete_item(self, owner: str, conversation_id: str, item_id: str) -> Head:
        async with self._editing(owner, conversation_id, to_delete=True) as (conversation, lease):
            if any(item_id in entry.deleted for entry in conversation.entries):
                return conversation.head
            responses = await responses_of(conversation_id, conversation.responses, self._store)
            deletion = deletion_of(item_id, conversation.folder, conversation.entries, responses)
            derived = Write([Change(conversation.family, clear=True)]) + deletion.derived
            # The new edition is random. The next number may have been used by a write that a failover then
            # lost, and a process may still have that edition cached.
            counts = {"size": deletion.size, "edition": secrets.randbits(48)}

            async def plan(outdated: bool) -> Write:
                return derived + await self._locked(conversation, lease, deletion.change, outdated, **counts)

            await settle(self._store, plan)
            lease.forget()
            self._cache.pop(conversation.folder, None)
            return conversation.head

    async def tracking(self, conversation: Conversation, response: str, *, running: bool) -> Write:
        """The write that adds a response's folder to `background` if it is `running`, or else removes it.

        No entry names a background response until its commit. Until then, this list is how `delete` finds it.
        """
        folder = conversation.folder
        head, stored = await self._store.read([(folder, "head"), (folder, "background")])
        self._parsed_head(folder, head)
        folders = sorted({*decode(stored or b"[]")} - {response} | ({response} if running else set()))
        put = {"background": encode(folders)} if folders else {}
        change = Change(folder, remove=["background"], put=put, ttl=self._ttl)
        expect = {(folder, "background"): stored} | ({(folder, "head"): head} if running else {})
        return Write(
            [change, *self._listing.renewing(conversation.owner, conversation.head.position)], expect
        )

    @asynccontextmanager
    async def _editing(
        self, owner: str, conversation_id: str, *, to_delete: bool = False
    ) -> AsyncIterator[tuple[Conversation, Lease]]:
        lease = await self.lock(owner, conversation_id, to_delete=to_delete)
        try:
            yield await self.load(owner, conversation_id), lease
        finally:
            await lease.give_up()

    async def _locked(
        self, loaded: Conversation, lease: Lease, change: Change, outdated: bool, **counts: Any
    ) -> Write:
        """The write that makes `change` and gives up the lease. `counts` are the head's new fields.

        The change is valid as long as the entries are still those that were `loaded`. So it goes ahead even
        if the lease has expired, unless someone else now holds the lease or has changed the entries.
        """
        now, proof = loaded, lease.proof
        if outdated:
            now, current = await self.load(loaded.owner, loaded.head.id), await lease.current_proof()
            if current is None or not now.has_the_entries_of(loaded):
                raise Overtaken("The lock on this conversation expired, so the turn was not stored.")
            proof = current
        write = self._changing(loaded.owner, change, replace(now.head, **counts), now.stored)
        return write + Write([lease.leaving()], proof)

    def _changing(self, owner: str, change: Change, head: Head, before: bytes | None) -> Write:
        """The write that makes `change` and stores `head`, if the stored head is still `before`."""
        place, stored = (change.folder, "head"), encode(asdict(head))
        change = replace(change, put={**change.put, "head": stored}, ttl=self._ttl)
        return Write(
            [change, *self._listing.renewing(owner, head.position)], {place: before}, {place: stored}
        )
