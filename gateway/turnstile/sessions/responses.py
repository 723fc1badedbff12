"""Stored responses. Each is one folder:

    response   the API object
    link       which turns came before it
    turn       its input and output items
    note:V     with `ids:V`, its note

A caller may choose a response's id and use it twice, so links also name a version, V. A link holds
the nearest ancestors, not only the parent: a long chain takes few reads, and survives a deletion.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from cachetools import LRUCache

from turnstile.errors import Failure, NotFound, Refusal
from turnstile.sessions.codec import decode, encode, folder_of, new_id
from turnstile.sessions.entries import CACHE_SIZE, Entry
from turnstile.sessions.items import Item
from turnstile.sessions.leases import Lease
from turnstile.sessions.stores import Change, Store
from turnstile.settings import Settings

_ANCESTORS = 32

RUNNING = ("queued", "in_progress")


def failed(response: Mapping[str, Any], refusal: Refusal) -> dict[str, Any]:
    # OpenAI's clients accept only a few codes here, and this is the one that blames the request.
    code = "invalid_prompt" if refusal.status < 500 else "server_error"
    return {**response, "status": "failed", "error": {"code": code, "message": str(refusal)}}


@dataclass(frozen=True, slots=True)
class Link:
    ancestors: Sequence[Sequence[str]] = ()
    """The folder and version of each, nearest first."""
    conversation: tuple[str, int] | None = None
    """The conversation that the chain began in, and how many of its entries came first."""
    inputs: int = 0
    """How many of the turn's items were its input."""
    version: str = field(default_factory=lambda: new_id("v"))


@dataclass(frozen=True, slots=True)
class Chain:
    entries: Sequence[Entry]
    folders: Sequence[str]
    next: Link
    """The link for a response that follows this chain."""


class Responses:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._cache: LRUCache[str, Entry] = LRUCache(CACHE_SIZE, lambda entry: entry.size + 1000)

    @staticmethod
    def folder(owner: str, response_id: str) -> str:
        return folder_of("response", owner, response_id)

    def lease(self, folder: str) -> Lease:
        """Held while a background response runs."""
        return Lease(self._store, folder, self._settings.lock_time)

    def change(
        self, folder: str, response: Mapping[str, Any], link: Link, turn: Mapping[str, bytes]
    ) -> Change:
        put = {"response": encode(response), "link": encode(asdict(link)), **turn}
        return Change(folder, clear=True, put=put, ttl=self._settings.store_ttl)

    async def get(self, owner: str, response_id: str) -> dict[str, Any]:
        folder = self.folder(owner, response_id)
        stored, holder = await self._store.read([(folder, "response"), self.lease(folder).place])
        if stored is None:
            raise NotFound("response")
        response: dict[str, Any] = decode(stored)
        if response["status"] in RUNNING and holder is None:
            return failed(response, Failure())
        return response

    async def inputs(self, owner: str, response_id: str) -> Sequence[Item]:
        folder = self.folder(owner, response_id)
        link, turn = await self._store.read([(folder, "link"), (folder, "turn")])
        if link is None or turn is None:
            raise NotFound("response")
        return Entry.decode(turn, None).items[: Link(**decode(link)).inputs]

    async def delete(self, owner: str, response_id: str) -> None:
        """Later responses of its chain go on without it."""
        folder = self.folder(owner, response_id)
        (link,) = await self._store.read([(folder, "link")])
        if link is None:
            raise NotFound("response")
        await self._store.write([Change(folder, clear=True), self.lease(folder).release])
        self._cache.pop(Link(**decode(link)).version, None)

    async def chain(self, owner: str, response_id: str) -> Chain:
        """The turns up to and including this response, oldest first."""
        field = "previous_response_id"
        folder = self.folder(owner, response_id)
        stored, response = await self._store.read([(folder, "link"), (folder, "response")])
        if stored is None or response is None:
            raise NotFound("response", field)
        if decode(response)["status"] in (*RUNNING, "failed"):
            raise Refusal("That response has not finished, so nothing can follow it.", field)
        last = Link(**decode(stored))
        found, wanted = [(folder, last.version)], last.ancestors
        while wanted:
            links = await self._store.read([(ancestor, "link") for ancestor, _ in wanted])
            alive = [
                (ancestor, link)
                for (ancestor, version), value in zip(wanted, links, strict=True)
                if value and (link := Link(**decode(value))).version == version
            ]
            found += [(ancestor, link.version) for ancestor, link in alive]
            wanted = alive[-1][1].ancestors if alive else ()
        entries = await self._entries(found[::-1])
        return Chain(entries, [folder for folder, _ in found], Link(found[:_ANCESTORS], last.conversation))

    async def _entries(self, turns: Sequence[tuple[str, str]]) -> list[Entry]:
        entries = {version: self._cache.get(version) for _, version in turns}
        missing = [(folder, version) for folder, version in turns if entries[version] is None]
        for start in range(0, len(missing), 64):  # In batches, to let other requests run.
            batch = missing[start : start + 64]
            stored = await self._store.read(
                [(folder, name) for folder, version in batch for name in ("turn", f"note:{version}")]
            )
            for (_, version), turn, note in zip(batch, stored[::2], stored[1::2], strict=True):
                if turn:
                    entries[version] = entry = Entry.decode(turn, note)
                    if entry.size < CACHE_SIZE // 2:
                        self._cache[version] = entry
        return [entry for entry in entries.values() if entry]
