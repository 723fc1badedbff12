"""The index of an owner's conversations.

Conversations are grouped by the hour in which they were created, so that one page takes few reads however
many there are. HASH stands for the owner, and HOUR counts hours since 1970:

    listing:HASH         HOUR     an empty value for each hour that has conversations
                         owner
    listing:HASH:HOUR    ID       for each conversation of that hour, its `created_at`
                         owner
    census               clean    an empty value, if the last census found no conversation outside the index

The index may still name conversations that have expired.

The first release kept no index, so its conversations are found by a *census*: a scan of the whole store. The
census is repeated now and then, because a replica of that release may still be creating conversations.
"""

import asyncio
import hashlib
import re
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache

from turnstile.errors import Unavailable
from turnstile.pacing import let_others_run
from turnstile.sessions.codec import decode, folder_of
from turnstile.sessions.renewal import with_margin
from turnstile.sessions.stores import Change, Store

_HOUR = 3600
_BATCH = 256

# The hex digits of a conversation's id are: 12 for the millisecond of its creation; a 7, where the first
# release's UUIDs have a 4; 3 for the microsecond; 12 random ones; and 4 for a checksum that includes the
# owner. So an id gives its own position in the list, and works as `after` even once it has been deleted.
_ID = re.compile("conv_([0-9a-f]{12})7([0-9a-f]{3})[0-9a-f]{16}")

_CLEAN = ("census", "clean")
"""Present if the last census found no conversation of the first release."""
_CLEAN_TTL = 10 * 365 * 86400
_QUICK, _REST = 0.05, 50
"""After a census that took over `_QUICK` seconds, the next one waits `_REST` times as long as that took."""
_CENSUS_WAIT = 1.0


class Position(NamedTuple):
    """Where a conversation stands in its owner's list."""

    created_at: int
    id: str


def conversation_folder(owner: str, conversation_id: str) -> str:
    return folder_of("conversation", owner, conversation_id)


def new_position(owner: str) -> Position:
    milliseconds, microseconds = divmod(time.time_ns() // 1000, 1000)
    stem = f"conv_{milliseconds:012x}7{microseconds:03x}{secrets.token_hex(6)}"
    return Position(milliseconds // 1000, stem + _checksum(owner, stem))


def position_in(owner: str, conversation_id: str) -> Position | None:
    """The position that the id encodes, or None unless `new_position` made the id for this owner."""
    if (parts := _ID.fullmatch(conversation_id)) and conversation_id.endswith(
        _checksum(owner, conversation_id[:-4])
    ):
        return Position(int(parts[1], 16) // 1000, conversation_id)
    return None


def _checksum(owner: str, stem: str) -> str:
    return hashlib.sha256(f"{owner} {stem}".encode()).hexdigest()[:4]


class Listing:
    def __init__(self, store: Store, ttl: float) -> None:
        self._store = store
        self._ttl = with_margin(ttl)
        self._census = _Census(store)

    def adding(self, owner: str, position: Position) -> list[Change]:
        hour, mark = position.created_at // _HOUR, {"owner": owner.encode()}
        return [
            Change(_index(owner), put={str(hour): b"", **mark}, ttl=self._ttl),
            Change(
                _index(owner, hour), put={position.id: b"%d" % position.created_at, **mark}, ttl=self._ttl
            ),
        ]

    def renewing(self, owner: str, position: Position) -> list[Change]:
        folders = _index(owner), _index(owner, position.created_at // _HOUR)
        return [Change(folder, ttl=self._ttl) for folder in folders]

    def removing(self, owner: str, position: Position) -> Change:
        return Change(_index(owner, position.created_at // _HOUR), remove=[position.id])

    async def walk(
        self, owner: str, after: Position | None, *, newest_first: bool
    ) -> AsyncGenerator[Sequence[Position], None]:
        """The positions that follow `after`, in one batch for each hour."""

        def follows(this: int | Position, that: int | Position) -> bool:
            return this < that if newest_first else this > that  # type: ignore[operator]

        unindexed: dict[int, list[Position]] = {}
        for position in await self._census.of(owner):
            unindexed.setdefault(position.created_at // _HOUR, []).append(position)
        indexed = map(int, (await self._store.read_folder(_index(owner))).keys() - {"owner"})
        hours = sorted({*indexed, *unindexed}, reverse=newest_first)
        hours = [hour for hour in hours if not (after and follows(after.created_at // _HOUR, hour))]
        for start in range(0, len(hours), _BATCH):
            batch = hours[start : start + _BATCH]
            there = await self._store.read([(_index(owner, hour), "owner") for hour in batch])
            for hour, is_there in zip(batch, there, strict=True):
                entries = await self._store.read_folder(_index(owner, hour)) if is_there else {}
                positions = [Position(int(value), name) for name, value in entries.items() if name != "owner"]
                positions = sorted([*positions, *unindexed.get(hour, ())], reverse=newest_first)
                yield [position for position in positions if not after or follows(position, after)]


def _index(owner: str, hour: int | None = None) -> str:
    return folder_of("listing", owner) + ("" if hour is None else f":{hour}")


class _Census:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._found: list[tuple[str, Position]] | None = None
        self._by_owner: LRUCache[str, list[Position]] = LRUCache(1024)
        self._running: asyncio.Task[None] | None = None
        self._due = 0.0

    async def of(self, owner: str) -> list[Position]:
        """The owner's conversations that the first release created. This starts a census if one is due.

        It waits for a running census for at most `_CENSUS_WAIT` seconds. The exception is a process's first
        census on a store that is not marked as clean: there is no earlier result, so it waits until the end.
        """
        if not self._running and time.monotonic() >= self._due:
            self._running = asyncio.create_task(self._take())
        if running := self._running:
            can_do_without = self._found is not None or await self._store.read([_CLEAN]) != [None]
            await asyncio.wait([running], timeout=_CENSUS_WAIT if can_do_without else None)
            if self._found is None and not can_do_without:
                raise Unavailable("The conversation store is unavailable; try again shortly.")
        by_owner, found = self._by_owner, self._found or []
        if owner not in by_owner:
            own = []
            for start in range(0, len(found), 4 * _BATCH):
                # A conversation does not record its owner, but its folder's name is derived from the owner.
                batch = found[start : start + 4 * _BATCH]
                own += [at for folder, at in batch if folder == conversation_folder(owner, at.id)]
                await let_others_run()
            by_owner[owner] = own
        return by_owner[owner]

    async def _take(self) -> None:
        began, found = time.monotonic(), {}
        try:
            with suppress(Unavailable):
                async for page in self._store.scan("conversation:"):
                    heads = await self._store.read([(folder, "head") for folder in page]) if page else []
                    for folder, stored in zip(page, heads, strict=True):
                        if stored and not _ID.fullmatch((head := decode(stored))["id"]):
                            found[folder] = Position(head["created_at"], head["id"])
                self._found, self._by_owner = list(found.items()), LRUCache(1024)
                took = time.monotonic() - began
                self._due = time.monotonic() + (_REST * took if took > _QUICK else 0)
                if (await self._store.read([_CLEAN]) == [None]) != bool(found):
                    put = {} if found else {_CLEAN[1]: b""}
                    await self._store.write([Change(_CLEAN[0], clear=True, put=put, ttl=_CLEAN_TTL)])
        finally:
            self._running = None
