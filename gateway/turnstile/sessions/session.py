"""A stored turn, from loading what came before it to committing it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from typing import Any

from turnstile.errors import NotFound, Refusal, Unavailable
from turnstile.history.notes import Note
from turnstile.sessions.continuation import Continuation, empty_reply
from turnstile.sessions.conversations import Conversation, Conversations
from turnstile.sessions.entries import Entry, check_size, items_of
from turnstile.sessions.items import Item
from turnstile.sessions.leases import Lease
from turnstile.sessions.notebook import Notebook, segment_cache
from turnstile.sessions.responses import Link, Responses
from turnstile.sessions.stores import Change, Store
from turnstile.settings import Settings
from turnstile.stops.reply import Span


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

    def __bool__(self) -> bool:
        return bool(self.conversation or self.previous_response_id or self.store)


class Sessions:
    """Everything that is kept in one store."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.settings = settings
        self.conversations = Conversations(store, settings)
        self.responses = Responses(store, settings)
        self._segments = segment_cache()

    def notebook(self, entries: Sequence[Entry] | None = None) -> Notebook:
        """The notes of these stored turns or, without any, of transcripts that clients resend."""
        known = None if entries is None else {entry.note.key: entry.note for entry in entries if entry.note}
        return Notebook(self.store, self._segments, self.settings.store_ttl, known)


class Session:
    """`open`, `take`, perhaps `commit`, and always `close`. Until `commit`, no history has changed."""

    def __init__(self, sessions: Sessions, owner: str, storage: Storage) -> None:
        self.storage = storage
        self.history: list[Item] = []
        self.continuation: Continuation | None = None
        """The cut reply that this turn goes on with."""
        self.notebook = sessions.notebook()
        self._cut: tuple[Sequence[Span], int] | None = None
        self._sessions = sessions
        self._owner = owner
        self._size = 0
        self._inputs: Sequence[Item] = ()
        self._continues = False
        self._link = Link()
        self._renewals: list[str] = []
        self._locked: tuple[Conversation, Lease] | None = None
        self._running: Lease | None = None
        self._leases: list[Lease] = []

    async def open(self) -> None:
        sessions, storage, owner = self._sessions, self.storage, self._owner
        entries: Sequence[Entry] = ()
        if storage.conversation:
            if not storage.read_only:
                self._leases.append(await sessions.conversations.lock(owner, storage.conversation))
            conversation = await sessions.conversations.load(owner, storage.conversation)
            self._locked = (conversation, self._leases[0]) if self._leases else None
            entries = conversation.entries
            self._link = Link(conversation=(storage.conversation, len(entries)))
        elif storage.previous_response_id:
            chain = await sessions.responses.chain(owner, storage.previous_response_id)
            self._link, self._renewals, entries = chain.next, list(chain.folders), chain.entries
            if chain.next.conversation:
                conversation_id, count = chain.next.conversation
                with suppress(NotFound):
                    conversation = await sessions.conversations.load(owner, conversation_id)
                    entries = [*conversation.entries[:count], *entries]
                    self._renewals.append(conversation.folder)
        else:
            await sessions.store.read([("probe", "probe")])  # Better a 503 now than after the reply.
        self.history = items_of(entries)
        self._cut = entries[-1].cut if entries else None
        self._size = sum(entry.size for entry in entries)
        if storage.conversation or storage.previous_response_id:
            self.notebook = sessions.notebook(entries)

    def take(self, inputs: Sequence[Item], field: str, *, continues: bool) -> None:
        """Take the request's own items. If it `continues`, its reply extends the last message."""
        check_size(self._size + len(Entry.encode(inputs)), self._sessions.settings, field)
        if len(self.history) + len(inputs) > (limit := self._sessions.settings.max_conversation_items):
            raise Refusal(
                f"The conversation would pass this server's limit of {limit} items; start a new one.", field
            )
        self._inputs, self._continues = inputs, continues

    def resume(self, *, from_text: bool) -> None:
        """Take a cut reply off the end of the history, to go on with it.

        Unless that can be done `from_text`, it is left to the template. An empty one is begun afresh.
        """
        written, count = self._cut if self._cut and from_text else ((), empty_reply(self.history))
        if count:
            self.continuation = Continuation(written, self.history[-count:])
            del self.history[-count:]

    async def announce(self, response: Mapping[str, Any]) -> None:
        """Let a background response be polled while it runs."""
        responses = self._sessions.responses
        folder = responses.folder(self._owner, response["id"])
        self._leases.append(lease := responses.lease(folder))
        if not await lease.take():
            raise Refusal("A response with this id is running.", "request_id", HTTPStatus.CONFLICT)
        self._running = lease
        await self._sessions.store.write([self._without_reply(response)])

    async def fail(self, response: Mapping[str, Any]) -> None:
        """Let whoever polls an announced response learn why it failed."""
        if self._running:
            with suppress(Unavailable):  # Then it reads as failed once its lease has gone, with no cause.
                await self._sessions.store.write([self._without_reply(response)], self._running.proof)

    def _without_reply(self, response: Mapping[str, Any]) -> Change:
        responses, link = self._sessions.responses, replace(self._link, inputs=len(self._inputs))
        folder = responses.folder(self._owner, response["id"])
        return responses.change(folder, response, link, {"turn": Entry.encode(self._inputs)})

    async def commit(
        self,
        outputs: Sequence[Item],
        noted: tuple[str, Note, list[int]] | None,
        response: Mapping[str, Any] | None = None,
        cut: Sequence[Span] | None = None,
    ) -> None:
        """Store the whole turn in one write. `noted` is its key, its note and its ids.

        `cut` is what the model wrote, if that was cut. With a `continuation`, `outputs` are the whole reply.
        """
        sessions, storage, earlier = self._sessions, self.storage, self.continuation
        added, replaces = earlier.stored(outputs) if earlier else (self._joining(outputs), ())
        # A reply that went on from its caller's opening words did not follow a generation prompt.
        resumable = None if cut is None or (self._continues and not earlier) else (cut, len(outputs))
        entry = partial(Entry.encode, [*self._inputs, *added], cut=resumable, replaces=replaces)
        changes, folder = [], None
        if response and storage.store:
            folder = sessions.responses.folder(self._owner, response["id"])
            link = replace(self._link, inputs=len(self._inputs))
            turn = {"turn": entry()}
            if noted:
                turn |= self.notebook.entries(*noted, folder, f":{link.version}")
                if not (storage.conversation or storage.previous_response_id):
                    # Its client may chain from it, or resend it: only the next request will tell.
                    changes += self.notebook.pointing(noted[0], (folder, f"note:{link.version}"))
            changes.append(sessions.responses.change(folder, response, link, turn))
            changes += [Change(ancestor, ttl=sessions.settings.store_ttl) for ancestor in self._renewals]
        if self._running:
            changes.append(self._running.release)

        if self._locked:
            conversation, lease = self._locked
            suffix = f":{conversation.head.entries}"
            notes = self.notebook.entries(*noted, conversation.folder, suffix) if noted else {}
            with suppress(NotFound):  # Deleted while the turn ran, so its owner wants nothing of it kept.
                await sessions.conversations.append(conversation, lease, entry(folder), notes, *changes)
        elif changes and not await sessions.store.write(
            changes, self._running.proof if self._running else None
        ):
            raise Unavailable("The response was deleted, or given up for lost, while it ran.")

    def _joining(self, outputs: Sequence[Item]) -> Sequence[Item]:
        last = (self._inputs or self.history or [{}])[-1]
        if self._continues and last.get("role") == "assistant" and outputs[0]["type"] == "message":
            return [{**outputs[0], "id": last["id"]}, *outputs[1:]]
        return outputs

    async def close(self) -> None:
        for lease in self._leases:
            await lease.give_up()
