"""Stored responses. Each is one folder, `response:HASH`:

    response   the API object
    link       a `Link`: which turns came before it, and its version, V
    turn       its input and output items (see `entries`)
    note:V     its note, if it has one (see `notebook`)
    ids:V      the note's token ids, unless its conversation or its family has them (see `commit`)
    family     the name of its family's folder (see `families`)
    prompt     the place of its `input_messages` in that folder, if they contain earlier turns
    events:N   the Nth batch of its events, if it ran in the background (see `events`)
    gap        its former link, once it has been deleted; only `family` and `owner` stay with it
    owner

A caller may choose a response's id and use it twice, so each response also has a random *version*, and a link
names both the folder and the version of an ancestor. A link lists the nearest ancestors, not only the parent,
so that a long chain takes few reads. Because a deleted response leaves its link behind as `gap`, a chain can
be followed however many of its responses are deleted.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from turnstile.errors import NotFound, Refusal, ServerError, Unavailable
from turnstile.sessions.cache import Cache
from turnstile.sessions.chain_cache import ChainCache
from turnstile.sessions.codec import decode, encode, folder_of
from turnstile.sessions.entries import CACHE_SIZE, Entry
from turnstile.sessions.events import EventWriter
from turnstile.sessions.families import Families, Link
from turnstile.sessions.following import Cursor
from turnstile.sessions.hangups import BEFORE_A_REFUSAL, wait_for_kept_turn
from turnstile.sessions.items import Item
from turnstile.sessions.leases import Lease
from turnstile.sessions.renewal import with_margin
from turnstile.sessions.stores import Change, Place, Store
from turnstile.sessions.writes import Write, settle
from turnstile.settings import Settings

_ANCESTORS = 32
_GRACE_TRIES, _GRACE_PAUSE = 8, 0.25
"""How long `get` waits before it calls a response failed: after an outage, a lease takes a moment to return.
"""

RUNNING = ("queued", "in_progress")


def failed(response: Mapping[str, Any], refusal: Refusal) -> dict[str, Any]:
    # OpenAI's clients accept only a few codes here, and this is the one that blames the request.
    code = "invalid_prompt" if refusal.status < 500 else "server_error"
    return {**response, "status": "failed", "error": {"code": code, "message": str(refusal)}}


@dataclass(frozen=True, slots=True)
class Chain:
    entries: Sequence[Entry]
    folders: Sequence[str]
    next: Link
    """The link for a response that follows this chain."""
    family: str = ""
    edition: bytes | None = None


class Responses:
    def __init__(self, store: Store, settings: Settings, cache: Cache | None = None) -> None:
        self._store = store
        self._settings = settings
        self._cache = Cache(CACHE_SIZE) if cache is None else cache
        self._families = Families(store, self._cache, settings.store_ttl)
        self._chains = ChainCache(store, self._cache)
        self.events = EventWriter(store, settings.commit_time)

    @staticmethod
    def folder(owner: str, response_id: str) -> str:
        return folder_of("response", owner, response_id)

    def lease(self, folder: str, label: bytes | None = None) -> Lease:
        """The lease that a running response holds, if it is in the background or is kept after a hang-up."""
        return Lease(self._store, folder, self._settings.lock_time, label=label)

    async def _read(self, folder: str, names: Sequence[str], *others: Place) -> list[bytes | None]:
        """Read these `names` in a response's folder, and any `others`.

        The first name must be one that every response has. If it is missing, the client may have just hung up
        on a turn that will be kept, so this waits for that turn and reads again.
        """
        places = [*((folder, name) for name in names), *others]
        values = await self._store.read(places)
        if values[0] is None:
            await wait_for_kept_turn(self.lease(folder), BEFORE_A_REFUSAL, self._settings.commit_time)
            return await self._store.read(places)
        return values

    def change(
        self, folder: str, response: Mapping[str, Any], link: Link, turn: Mapping[str, bytes]
    ) -> Change:
        put = {"response": encode(response), "link": encode(asdict(link)), **turn}
        return Change(folder, clear=True, put=put, ttl=self._settings.store_ttl)

    async def replacing(self, folder: str, outdated: bool) -> Write:
        """What to write with a new response's `change`, in case it replaces an earlier one with the same id.

        Replacing that response deletes it, so its family's folder is cleared as well.
        """
        link, family = (
            await self._store.read([(folder, "link"), (folder, "family")]) if outdated else (None, None)
        )
        return Write([Change(family.decode(), clear=True)] if family else [], {(folder, "link"): link})

    async def get(self, owner: str, response_id: str, version: str | None = None) -> dict[str, Any]:
        """The stored API object. With a `version`, any other version is not found.

        If it is marked as running but nobody holds its lease, its process has died. It is then stored as
        failed, so that no later read can give a different result.
        """
        folder = self.folder(owner, response_id)
        lease = self.lease(folder)
        for tries_left in reversed(range(_GRACE_TRIES)):
            stored, link, prompt, holder = await self._read(
                folder, ("response", "link", "prompt"), lease.place
            )
            if stored is None or (version and link and decode(link)["version"] != version):
                raise NotFound("response")
            response: dict[str, Any] = decode(stored)
            if prompt:
                (messages,) = await self._store.read([tuple(decode(prompt))])
                response["input_messages"] = messages and decode(messages)
            if response["status"] not in RUNNING or holder or lease.is_held_here:
                return response
            await asyncio.sleep(_GRACE_PAUSE if tries_left else 0)
        response = failed(response, ServerError())
        change = Change(folder, put={"response": encode(response)}, essential=True)
        with suppress(Unavailable):
            if not await self._store.write([change], {(folder, "response"): stored, lease.place: None}):
                return await self.get(owner, response_id, version)
        return response

    async def poll(self, owner: str, response_id: str, version: str | None = None) -> dict[str, Any]:
        """Like `get`, but a background response that is running or has failed includes its output so far."""
        response = await self.get(owner, response_id, version)
        if response["status"] not in (*RUNNING, "failed"):
            return response
        cursor = await self.cursor(owner, response_id, version)
        key = "progress", cursor.version  # Cache the cursor, so that each poll reads only new events.
        cursor = self._cache.get(key, cursor).copy()
        await cursor.read(self._store)
        while cursor.is_behind:
            await cursor.read(self._store)
        self._cache[key] = cursor
        status = "in_progress" if response["status"] in RUNNING else "incomplete"
        return {**response, "output": cursor.progress.output(status)}

    async def cursor(self, owner: str, response_id: str, version: str | None = None) -> Cursor:
        """A cursor at the start of a background response's events."""
        folder = self.folder(owner, response_id)
        if version is None:
            (link,) = await self._store.read([(folder, "link")])
            if link is None:
                raise NotFound("response")
            version = Link(**decode(link)).version
        return Cursor(folder, self.lease(folder).place, version)

    async def inputs(self, owner: str, response_id: str) -> Sequence[Item]:
        folder = self.folder(owner, response_id)
        link, turn = await self._read(folder, ("link", "turn"))
        if link is None or turn is None:
            raise NotFound("response")
        return Entry.decode(turn, None).items[: Link(**decode(link)).inputs]

    async def delete(self, owner: str, response_id: str) -> None:
        """Delete a response. The later responses of its chain go on without it."""
        folder = self.folder(owner, response_id)

        async def plan(outdated: bool) -> Write:
            stored, family = await self._store.read([(folder, "link"), (folder, "family")])
            if stored is None:
                raise NotFound("response")
            link = Link(**decode(stored))
            self._chains.forget(family.decode() if family else "")
            gap = {"gap": stored, "owner": owner.encode()} | ({"family": family} if family else {})
            ttl = with_margin(self._settings.store_ttl)
            changes = [
                Change(folder, clear=True, put=gap if link.ancestors else {}, ttl=ttl, essential=True),
                self.lease(folder).release,
            ]
            expect = {(folder, "link"): stored, (folder, "family"): family}
            write = Write(changes, expect, witness={(folder, "link"): None})
            return write + await self._families.without(owner, family.decode(), link) if family else write

        await settle(self._store, plan)

    async def chain(self, owner: str, response_id: str) -> Chain:
        """The turns up to and including this response, oldest first."""
        field = "previous_response_id"
        folder = self.folder(owner, response_id)
        stored, response, family = await self._read(folder, ("link", "response", "family"))
        if stored is None or response is None:
            raise NotFound("response", field, code="previous_response_not_found")
        if decode(response)["status"] in (*RUNNING, "failed"):
            raise Refusal("That response has not finished, so nothing can follow it.", field)
        last = Link(**decode(stored))
        lineage = await self._families.lineage(owner, folder, last, family.decode() if family else None)
        # Deleted ancestors stay in the link, so that following the chain visits and renews their gaps.
        link = Link([(folder, last.version), *last.ancestors][:_ANCESTORS], last.conversation)
        entries, folders = await self._chains.of(lineage, last.version)
        return Chain(entries, folders, link, lineage.family, lineage.edition)
