"""A stored turn, from loading what came before it to committing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from turnstile.errors import Refusal
from turnstile.sessions.background import Background
from turnstile.sessions.commit import Commit, Noted
from turnstile.sessions.continuation import Continuation, empty_reply
from turnstile.sessions.discards import mark_discarded
from turnstile.sessions.entries import Entry, check_size, items_of
from turnstile.sessions.events import EventLog
from turnstile.sessions.hangups import HUNG_UP, KEPT
from turnstile.sessions.items import Item
from turnstile.sessions.leases import Lease
from turnstile.sessions.past import Past
from turnstile.sessions.repeats import Claim, Result
from turnstile.sessions.sessions import Sessions
from turnstile.stops.reply import Span

__all__ = ["Session", "Sessions", "Storage"]


@dataclass(frozen=True, slots=True)
class Storage:
    """What a request asks of the store."""

    conversation: str | None = None
    previous_response_id: str | None = None
    store: bool = False
    """Whether the response can be retrieved and chained from."""
    background: bool = False
    read_only: bool = False
    """Whether the turn reads its history, but locks nothing and adds nothing to it."""
    private: bool = False
    """Whether the request said `store: false`, so that not even a note of it may be written."""
    keep: bool = False
    """Whether the turn is stored, as far as it got, if its client hangs up."""

    @property
    def writes(self) -> bool:
        return bool(self.conversation or self.store) and not self.read_only

    def __bool__(self) -> bool:
        return bool(self.conversation or self.previous_response_id or self.store)


class Session:
    """One turn's use of the store.

    Call `open` and then `take`, `commit` if the turn is to be stored, and always `close`. No history changes
    before `commit`.
    """

    def __init__(self, sessions: Sessions, owner: str, storage: Storage, claim: Claim | None = None) -> None:
        self.storage = storage
        self.claim = claim
        self.history: list[Item] = []
        self.continuation: Continuation | None = None
        """The cut reply that this turn continues."""
        self.notebook = sessions.notebook(owner=owner)
        self._sessions = sessions
        self._past = Past(sessions, owner, self.notebook)
        self._inputs: Sequence[Item] = ()
        self._continues = False
        self._background: Background | None = None
        self._leases: list[Lease] = []
        """The leases that the commit gives up."""
        self._reservation: Lease | None = None
        self.lock: Lease | None = None
        """The lock on the turn's conversation."""

    async def open(self) -> None:
        """Lock and load the history. If the store cannot take writes, fail now and not after the reply."""
        sessions, storage, owner = self._sessions, self.storage, self._past.owner
        # A turn on a conversation normally needs no probe, because taking its lock is a write.
        if storage.writes and (sessions.room.was_full or not storage.conversation):
            await sessions.room.check()
        if storage.conversation:
            if storage.read_only:
                await sessions.conversations.wait_for_kept_turn(owner, storage.conversation)
            else:
                label = KEPT if storage.keep and not storage.background else None
                self.lock = await sessions.conversations.lock(owner, storage.conversation, label=label)
                self._leases.append(self.lock)
            self._past = await Past.of_conversation(sessions, owner, storage.conversation, self.lock)
        elif storage.previous_response_id:
            self._past = await Past.of_response(sessions, owner, storage.previous_response_id)
        self.notebook, self.history = self._past.notebook, items_of(self._past.entries)

    def take(self, inputs: Sequence[Item], field: str, *, continues: bool) -> None:
        """Take the request's own items. If it `continues`, its reply extends the last message."""
        size = sum(entry.total for entry in self._past.entries) + len(Entry.encode(inputs))
        check_size(size, self._sessions.settings, field)
        if len(self.history) + len(inputs) > (limit := self._sessions.settings.max_conversation_items):
            raise Refusal(
                f"The conversation would pass this server's limit of {limit} items; start a new one.", field
            )
        self._inputs, self._continues = inputs, continues

    def resume(self, *, from_text: bool) -> None:
        """Take a cut reply off the end of the history, and make it this turn's `continuation`.

        That needs the reply's stored text, and a model that can continue `from_text`. Otherwise the reply
        stays in the history for the template to leave open, unless it is empty: an empty one is begun afresh.
        """
        cut = self._past.entries[-1].cut if self._past.entries else None
        written, count = cut if cut and from_text else ((), empty_reply(self.history))
        if count:
            self.continuation = Continuation(written, self.history[-count:])
            del self.history[-count:]

    async def reserve(self, response_id: str) -> None:
        """Take the response's lease, so that a read just after a hang-up waits until it is stored."""
        if self.storage.keep and self.storage.store and not self.storage.background:
            responses = self._sessions.responses
            self._reservation = responses.lease(responses.folder(self._past.owner, response_id), KEPT)
            await self._reservation.take()

    async def tell_of_hang_up(self) -> None:
        """Tell the requests that wait for this turn that its client has hung up (see `hangups`)."""
        for lease in filter(None, (self.lock, self._reservation)):
            await lease.relabel(HUNG_UP)

    async def announce(self, response: Mapping[str, Any]) -> None:
        """Let a background response be polled while it runs."""
        self._background = Background(self._past, response, self._inputs)
        self._leases.append(self._background.lease)
        await self._background.announce(self.claim)

    def log(self) -> EventLog:
        """Open the log for the events of a response that has been announced."""
        assert self._background is not None
        return self._background.log()

    async def fail(self, response: Mapping[str, Any]) -> None:
        """Store an announced response as failed, so that a client which polls it learns the cause."""
        if self._background:
            await self._background.fail(response)

    async def discard(self, response_id: str) -> None:
        """Mark a response as discarded, so that later references to its items get no 404 (see `discards`)."""
        if self.storage.store and not (self.storage.conversation or self._background):
            sessions = self._sessions
            await mark_discarded(sessions.store, self._past.owner, response_id, sessions.settings.store_ttl)

    async def commit(
        self,
        outputs: Sequence[Item],
        noted: Noted | None,
        response: Mapping[str, Any] | None = None,
        cut: Sequence[Span] | None = None,
        result: Result | None = None,
    ) -> None:
        """Store the whole turn in one write.

        If the reply was cut, `cut` is what the model wrote. If the turn is a `continuation`, `outputs` must
        be the whole reply. `result` is what to answer if a chat completion is repeated with its
        `Idempotency-Key`.
        """
        earlier, stored = self.continuation, response if self.storage.store else None
        if not (stored or self._past.lock):
            return
        added, replaces = earlier.stored(outputs) if earlier else (self._joining(outputs), ())
        # If the caller supplied the reply's opening words, the model's text did not directly follow a
        # generation prompt. Such a reply cannot be continued from that text, so the text is not stored.
        resumable = None if cut is None or (self._continues and not earlier) else (cut, len(outputs))
        entry = partial(Entry.encode, [*self._inputs, *added], cut=resumable, replaces=replaces)
        result = (
            {"response": (stored["id"], self._past.link.version)} if stored else result or {"body": response}
        )
        recorded = (self.claim, result) if self.claim and not self._background else None
        commit = Commit(
            self._past,
            entry,
            inputs=len(self._inputs),
            noted=noted,
            response=stored,
            background=self._background,
            recorded=recorded,
        )
        if await commit.make():
            for lease in self._leases:
                lease.forget()

    def _joining(self, outputs: Sequence[Item]) -> Sequence[Item]:
        """Give a reply the id of the assistant's message that it extends, so that the two read as one."""
        last = (self._inputs or self.history or [{}])[-1]
        if self._continues and last.get("role") == "assistant" and outputs[0]["type"] == "message":
            return [{**outputs[0], "id": last["id"]}, *outputs[1:]]
        return outputs

    async def close(self) -> None:
        for lease in filter(None, (*self._leases, self._reservation)):
            await lease.give_up()
