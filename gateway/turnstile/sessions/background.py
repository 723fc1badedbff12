"""A background response in the store, from its announcement until it is committed or fails.

To *announce* a response is to store it before it has any output, so that any replica can answer a poll.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from turnstile.errors import Refusal, Unavailable
from turnstile.sessions.codec import encode
from turnstile.sessions.entries import Entry
from turnstile.sessions.events import EventLog
from turnstile.sessions.items import Item
from turnstile.sessions.past import Past
from turnstile.sessions.repeats import Claim
from turnstile.sessions.stores import Change, Place
from turnstile.sessions.writes import Overtaken, Write, settle


class Background:
    """One background response. The caller must give up its `lease` at the end."""

    def __init__(self, past: Past, response: Mapping[str, Any], inputs: Sequence[Item]) -> None:
        self._past = past
        self._store = past.sessions.store
        self._result = {"response": (response["id"], past.link.version)}
        self._announcement = past.followed_by(response, len(inputs), {"turn": Entry.encode(inputs)})
        self._folder = self._announcement.folder
        self.lease = past.sessions.responses.lease(self._folder)

    async def announce(self, claim: Claim | None) -> None:
        if not await self.lease.take():
            raise Refusal("A response with this id is running.", "request_id", HTTPStatus.CONFLICT)

        async def plan(outdated: bool) -> Write:
            write = Write([self._announcement], witness=self._as_announced("link"))
            write += await self._past.sessions.responses.replacing(self._folder, outdated)
            write += await self._tracking(running=True)
            return write + await claim.recording(self._result, outdated) if claim else write

        await settle(self._store, plan)

    def log(self) -> EventLog:
        """Open the log for the response's events. Call this after `announce`."""
        return self._past.sessions.responses.events.open(self._folder, self._announcement.put["link"])

    async def ending(self, outdated: bool) -> Write:
        """What the commit must also write: give up the lease, provided that the announcement is intact."""
        expect = self._as_announced("response", "link")
        if outdated and await self._store.read(list(expect)) != list(expect.values()):
            raise Overtaken("The response was deleted, or given up for lost, while it ran.")
        return Write([self.lease.leaving()], expect) + await self._tracking(running=False)

    async def fail(self, response: Mapping[str, Any]) -> None:
        """Store the failed `response`, so that a client which polls it learns the cause."""
        change = Change(self._folder, put={"response": encode(response)}, essential=True)
        # If this write fails, the response still reads as failed once its lease is gone, but with no cause.
        with suppress(Unavailable):
            await self._store.write([change], self._as_announced("response", "link"))

    async def withdraw(self) -> None:
        """Delete the announcement."""
        with suppress(Unavailable):
            await self._store.write([Change(self._folder, clear=True)], self._as_announced("link"))

    def _as_announced(self, *names: str) -> dict[Place, bytes | None]:
        return {(self._folder, name): self._announcement.put[name] for name in names}

    async def _tracking(self, *, running: bool) -> Write:
        past = self._past
        if past.lock and past.conversation:
            return await past.sessions.conversations.tracking(
                past.conversation, self._folder, running=running
            )
        return Write()
