"""Conversations. Each is one folder:

    head       the API object, how many entries there are, their size, and an edition
    turn:N     the items that one turn or one call added, and the response that holds a copy of them;
               for a reply that was cut or continued, what `Entry` needs to go on with it
    note:N     with `ids:N`, that turn's note

Entries are only appended, unless an item is deleted, which starts a new edition. So a process that
has read a conversation before reads only what is new.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from http import HTTPStatus
from typing import Any

from cachetools import LRUCache

from turnstile.errors import NotFound, Refusal, Unavailable
from turnstile.sessions.codec import decode, encode, folder_of, new_id
from turnstile.sessions.entries import CACHE_SIZE, Entry, check_size
from turnstile.sessions.items import Item
from turnstile.sessions.leases import Lease
from turnstile.sessions.stores import Change, Store
from turnstile.settings import Settings

# A client that hangs up and retries at once must not meet its own lock.
_LOCK_TRIES, _LOCK_PAUSE = 5, 0.03


@dataclass(frozen=True, slots=True)
class Head:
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


@dataclass(frozen=True, slots=True)
class Conversation:
    folder: str
    head: Head
    entries: Sequence[Entry]


class Conversations:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._ttl = settings.store_ttl
        self._cache: LRUCache[str, Conversation] = LRUCache(CACHE_SIZE, lambda found: found.head.size + 1000)

    async def create(self, owner: str, metadata: Mapping[str, str], items: Sequence[Item]) -> Head:
        entry = Entry.encode(items)
        check_size(len(entry), self._settings, "items")
        head = Head(new_id("conv"), int(time.time()), metadata, entries=1, size=len(entry))
        put = {"head": encode(asdict(head)), "turn:0": entry}
        await self._store.write([Change(_folder(owner, head.id), put=put, ttl=self._ttl)])
        return head

    async def head(self, owner: str, conversation_id: str) -> Head:
        return (await self._read_head(_folder(owner, conversation_id)))[0]

    async def load(self, owner: str, conversation_id: str) -> Conversation:
        folder = _folder(owner, conversation_id)
        head, _ = await self._read_head(folder)
        cached = self._cache.get(folder)
        entries = (
            list(cached.entries[: head.entries]) if cached and cached.head.edition == head.edition else []
        )
        for start in range(len(entries), head.entries, 64):  # In batches, to let other requests run.
            numbers = range(start, min(start + 64, head.entries))
            stored = await self._store.read(
                [(folder, f"{kind}:{n}") for n in numbers for kind in ("turn", "note")]
            )
            for turn, note in zip(stored[::2], stored[1::2], strict=True):
                if turn is None:
                    raise NotFound("conversation", "conversation")
                entries.append(Entry.decode(turn, note))
        conversation = Conversation(folder, head, entries)
        if head.size < CACHE_SIZE // 2:
            self._cache[folder] = conversation
        return conversation

    async def update(self, owner: str, conversation_id: str, metadata: Mapping[str, str]) -> Head:
        folder = _folder(owner, conversation_id)
        while True:
            head, stored = await self._read_head(folder)
            head = replace(head, metadata=metadata)
            change = Change(folder, put={"head": encode(asdict(head))}, ttl=self._ttl)
            if await self._store.write([change], {(folder, "head"): stored}):
                return head

    async def delete(self, owner: str, conversation_id: str) -> None:
        """Also deletes its responses. A turn that is running finishes, but is not kept."""
        while True:
            conversation = await self.load(owner, conversation_id)
            folder = conversation.folder
            changes = [Change(folder, clear=True), *_without_responses(conversation.entries)]
            if await self._store.write(changes, {(folder, "head"): encode(asdict(conversation.head))}):
                self._cache.pop(folder, None)
                return

    async def lock(self, owner: str, conversation_id: str) -> Lease:
        """The right to change the items. The caller gives it up, unless a write that took it has."""
        lease = Lease(self._store, _folder(owner, conversation_id), self._settings.lock_time)
        for _ in range(_LOCK_TRIES):
            if await lease.take():
                return lease
            await asyncio.sleep(_LOCK_PAUSE)
        raise Refusal("Another turn is running on this conversation.", "conversation", HTTPStatus.CONFLICT)

    async def append(
        self,
        conversation: Conversation,
        lease: Lease,
        entry: bytes,
        notes: Mapping[str, bytes],
        *also: Change,
    ) -> None:
        """Add an entry, make the other changes and give up the lease, in one write."""
        head = conversation.head
        change = Change(conversation.folder, put={f"turn:{head.entries}": entry, **notes})
        await self._commit(lease, change, also, entries=head.entries + 1, size=head.size + len(entry))

    async def add_items(self, owner: str, conversation_id: str, items: Sequence[Item]) -> None:
        async with self._editing(owner, conversation_id) as (conversation, lease):
            entry = Entry.encode(items)
            check_size(conversation.head.size + len(entry), self._settings, "items")
            await self.append(conversation, lease, entry, {})

    async def delete_item(self, owner: str, conversation_id: str, item_id: str) -> Head:
        """Also deletes the response that holds the item, and the notes from there on, which spell it out."""
        async with self._editing(owner, conversation_id) as (conversation, lease):
            head, entries = conversation.head, conversation.entries
            put, gone = {}, {item_id}
            holders: list[int] = []
            for n, entry in reversed(list(enumerate(entries))):
                if len(kept := [item for item in entry.items if item["id"] not in gone]) < len(entry.items):
                    put[f"turn:{n}"] = Entry.encode(kept)
                    holders.insert(0, n)
                    gone.update(entry.replaces)  # A cut reply that this one replaced spells the item out too.
            if not holders:
                raise NotFound("item")
            notes = [f"{kind}:{n}" for n in range(holders[0], head.entries) for kind in ("note", "ids")]
            size = head.size - sum(entries[n].size for n in holders) + sum(map(len, put.values()))
            change = Change(conversation.folder, remove=notes, put=put)
            responses = _without_responses([entries[n] for n in holders])
            await self._commit(lease, change, responses, size=size, edition=head.edition + 1)
            self._cache.pop(conversation.folder, None)
            return head

    @asynccontextmanager
    async def _editing(self, owner: str, conversation_id: str) -> AsyncIterator[tuple[Conversation, Lease]]:
        lease = await self.lock(owner, conversation_id)
        try:
            yield await self.load(owner, conversation_id), lease
        finally:
            await lease.give_up()

    async def _commit(self, lease: Lease, change: Change, also: Sequence[Change], **counts: Any) -> None:
        # The lease guards the entries, but not the metadata beside their count, nor against a delete.
        folder = change.folder
        while True:
            head, stored = await self._read_head(folder)
            put = {**change.put, "head": encode(asdict(replace(head, **counts)))}
            changes = [replace(change, put=put, ttl=self._ttl), *also, lease.release]
            if await self._store.write(changes, {(folder, "head"): stored, **lease.proof}):
                lease.forget()
                return
            if await self._store.read([lease.place]) != list(lease.proof.values()):
                raise Unavailable("The lock on this conversation expired, so the turn was not stored.")

    async def _read_head(self, folder: str) -> tuple[Head, bytes]:
        (stored,) = await self._store.read([(folder, "head")])
        if stored is None:
            self._cache.pop(folder, None)
            raise NotFound("conversation", "conversation")
        return Head(**decode(stored)), stored


def _folder(owner: str, conversation_id: str) -> str:
    return folder_of("conversation", owner, conversation_id)


def _without_responses(entries: Sequence[Entry]) -> list[Change]:
    return [Change(entry.response, clear=True) for entry in entries if entry.response]
