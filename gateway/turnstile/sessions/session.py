"""A stored turn, from loading what came before it to committing it."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from http import HTTPStatus
from typing import Any

from turnstile.errors import NotFound, Refusal, StoreFull, Unavailable
from turnstile.history.notes import Note
from turnstile.sessions.cache import Cache
from turnstile.sessions.codec import encode
from turnstile.sessions.continuation import Continuation, empty_reply
from turnstile.sessions.conversations import Conversation, Conversations
from turnstile.sessions.entries import Entry, check_size, items_of
from turnstile.sessions.families import Link, family_of
from turnstile.sessions.items import Item
from turnstile.sessions.leases import Lease
from turnstile.sessions.notebook import Notebook
from turnstile.sessions.repeats import Claim, Repeats, Result
from turnstile.sessions.responses import Chain, Responses
from turnstile.sessions.room import Room
from turnstile.sessions.stores import Change, Store
from turnstile.sessions.writes import Overtaken, Plan, Write, settle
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
    private: bool = False
    """Whether it said `store: false`, so that not even a note of it may be written."""

    @property
    def writes(self) -> bool:
        return bool(self.conversation or self.store) and not self.read_only

    def __bool__(self) -> bool:
        return bool(self.conversation or self.previous_response_id or self.store)


class Sessions:
    """Everything that is kept in one store."""

    def __init__(self, store: Store, settings: Settings) -> None:
        # A note that is only in memory cannot be read again, so nothing else may crowd it out.
        self._unstored = Cache(settings.store_cache_size // 4)
        self._cache = Cache(settings.store_cache_size - settings.store_cache_size // 4)
        self.store = store
        self.settings = settings
        self.conversations = Conversations(store, settings, self._cache)
        self.responses = Responses(store, settings, self._cache)
        self.repeats = Repeats(store, settings)
        self.room = Room(store)

    def notebook(
        self,
        entries: Sequence[Entry] | None = None,
        *,
        reading: Hashable = None,
        owner: str = "",
        private: bool = False,
    ) -> Notebook:
        """The notes of these stored turns or, without any, of transcripts that clients resend."""
        known = None if entries is None else {entry.note.key: entry.note for entry in entries if entry.note}
        return Notebook(
            self.store,
            self._cache,
            self.settings.store_ttl,
            known,
            reading=reading,
            owner=owner,
            unstored=self._unstored,
            private=private,
        )


class Session:
    """`open`, `take`, perhaps `commit`, and always `close`. Until `commit`, no history has changed."""

    def __init__(self, sessions: Sessions, owner: str, storage: Storage, claim: Claim | None = None) -> None:
        self.storage = storage
        self.claim = claim
        self.history: list[Item] = []
        self.continuation: Continuation | None = None
        """The cut reply that this turn goes on with."""
        self.notebook = sessions.notebook()
        self._sessions = sessions
        self._owner = owner
        self._entries: Sequence[Entry] = ()
        self._inputs: Sequence[Item] = ()
        self._continues = False
        self._link = Link()
        self._chain: Chain | None = None
        self._conversation: Conversation | None = None
        """The one that the turn is on, or that its chain began in."""
        self._lock: Lease | None = None
        self._running: Lease | None = None
        self._announced: Change | None = None
        self._leases: list[Lease] = []

    async def open(self) -> None:
        """A store that could not take the turn refuses it here, and not after the reply."""
        sessions, storage, owner = self._sessions, self.storage, self._owner
        locks = storage.conversation and not storage.read_only  # That is a write, so it serves as the probe.
        if (storage.store and not locks) or (locks and sessions.room.in_doubt):
            await sessions.room.check()
        if storage.conversation:
            if locks:
                self._lock = await sessions.conversations.lock(owner, storage.conversation)
                self._leases.append(self._lock)
            self._conversation = conversation = await sessions.conversations.load(owner, storage.conversation)
            self._entries = conversation.entries
            self._link = Link(conversation=(storage.conversation, len(self._entries)))
            self.notebook = sessions.notebook(self._entries, reading=conversation.reading)
        elif storage.previous_response_id:
            self._chain = chain = await sessions.responses.chain(owner, storage.previous_response_id)
            self._link, self._entries, reading = chain.next, chain.entries, None
            if chain.next.conversation:
                conversation_id, count = chain.next.conversation
                with suppress(NotFound):
                    self._conversation = conversation = await sessions.conversations.load(
                        owner, conversation_id
                    )
                    self._entries, reading = (
                        [*conversation.entries[:count], *chain.entries],
                        conversation.reading,
                    )
            self.notebook = sessions.notebook(self._entries, reading=(chain.edition or object(), reading))
        self.history = items_of(self._entries)

    def take(self, inputs: Sequence[Item], field: str, *, continues: bool) -> None:
        """Take the request's own items. If it `continues`, its reply extends the last message."""
        size = sum(entry.total for entry in self._entries) + len(Entry.encode(inputs))
        check_size(size, self._sessions.settings, field)
        if len(self.history) + len(inputs) > (limit := self._sessions.settings.max_conversation_items):
            raise Refusal(
                f"The conversation would pass this server's limit of {limit} items; start a new one.", field
            )
        self._inputs, self._continues = inputs, continues

    def resume(self, *, from_text: bool) -> None:
        """Take a cut reply off the end of the history, to go on with it.

        Unless that can be done `from_text`, it is left to the template. An empty one is begun afresh.
        """
        cut = self._entries[-1].cut if self._entries else None
        written, count = cut if cut and from_text else ((), empty_reply(self.history))
        if count:
            self.continuation = Continuation(written, self.history[-count:])
            del self.history[-count:]

    # A background response

    async def announce(self, response: Mapping[str, Any]) -> None:
        """Let a background response be polled while it runs."""
        sessions, change = self._sessions, self._as_stored(response, Entry.encode(self._inputs))
        self._leases.append(lease := sessions.responses.lease(change.folder))
        if not await lease.take():
            raise Refusal("A response with this id is running.", "request_id", HTTPStatus.CONFLICT)

        async def plan(outdated: bool) -> Write:
            write = Write([change], witness={(change.folder, "link"): change.put["link"]})
            write += await sessions.responses.replacing(change.folder, outdated)
            if self._lock and self._conversation:
                write += await sessions.conversations.tracking(
                    self._conversation, change.folder, running=True
                )
            if self.claim:
                write += await self.claim.recording({"response": response["id"]}, outdated)
            return write

        self._running, self._announced = lease, change  # Already, so that `fail` finds it if it lands unseen.
        await settle(sessions.store, plan)

    async def fail(self, response: Mapping[str, Any]) -> None:
        """Let whoever polls an announced response learn why it failed."""
        if announced := self._announced:
            place, stored = (announced.folder, "response"), encode(response)
            change = Change(announced.folder, put={"response": stored}, essential=True)
            with suppress(Unavailable):  # Then it reads as failed once its lease has gone, with no cause.
                await self._sessions.store.write([change], {place: announced.put["response"]})

    async def _ending_the_run(self, announced: Change, outdated: bool) -> Write:
        assert self._running is not None
        expect = {(announced.folder, name): announced.put[name] for name in ("response", "link")}
        if outdated and await self._sessions.store.read(list(expect)) != list(expect.values()):
            raise Overtaken("The response was deleted, or given up for lost, while it ran.")
        write = Write([self._running.release], expect)
        if self._lock and self._conversation:
            write += await self._sessions.conversations.tracking(
                self._conversation, announced.folder, running=False
            )
        return write

    # The commit

    async def commit(
        self,
        outputs: Sequence[Item],
        noted: tuple[str, Note, list[int]] | None,
        response: Mapping[str, Any] | None = None,
        cut: Sequence[Span] | None = None,
        result: Result | None = None,
    ) -> None:
        """Store the whole turn in one write. `noted` is its key, its note and its ids.

        `cut` is what the model wrote, if that was cut. With a `continuation`, `outputs` are the whole reply.
        `result` is what a repeat of a chat gets.
        """
        sessions, earlier = self._sessions, self.continuation
        stored = response if self.storage.store else None
        if not (stored or self._lock):
            return
        added, replaces = earlier.stored(outputs) if earlier else (self._joining(outputs), ())
        # A reply that went on from its caller's opening words did not follow a generation prompt.
        resumable = None if cut is None or (self._continues and not earlier) else (cut, len(outputs))
        entry = partial(Entry.encode, [*self._inputs, *added], cut=resumable, replaces=replaces)
        notes, note, ids_apart = await self._filed(noted, stored)
        claim = None if self._announced else self.claim
        result = {"response": stored["id"]} if stored else result or {"body": response}

        own, copies = Write(), len(encode(result)) if claim else 0
        if stored:
            beside = len(encode(stored)) + len(encode(asdict(self._link)))
            change = self._as_stored(stored, entry(copies=beside), note)
            own = Write([change], witness={(change.folder, "response"): change.put["response"]})
            own += Write(self._beside_the_response(change.folder, noted))
            copies += sum(map(len, change.put.values()))
        folder = own.changes[0].folder if stored else None
        appended = entry(folder, repeat=claim.folder if claim else None, copies=copies) if self._lock else b""

        async def plan(outdated: bool) -> Write:
            write = Write()
            if self._lock and self._conversation:
                conversations = sessions.conversations
                write = await conversations.appending(
                    self._conversation, self._lock, appended, notes, outdated, copies
                )
            write += own + await self._unless_deleted_since(ids_apart, outdated)
            if self._announced:
                write += await self._ending_the_run(self._announced, outdated)
            elif folder:
                write += await sessions.responses.replacing(folder, outdated)
            if claim:
                write += await claim.recording(result, outdated)
            return replace(write, changes=[replace(change, essential=True) for change in write.changes])

        await self._insist(plan)

    async def _insist(self, plan: Plan) -> None:
        """A finished reply is worth waiting for the store."""
        sessions = self._sessions
        try:
            await settle(sessions.store, plan, sessions.settings.commit_time, insist=True)
        except NotFound:  # The conversation was deleted while the turn ran, so nothing of it is to be kept.
            if announced := self._announced:
                expect = {(announced.folder, "link"): announced.put["link"]}
                with suppress(Unavailable):
                    await sessions.store.write([Change(announced.folder, clear=True)], expect)
        except StoreFull:
            sessions.room.in_doubt = True
            raise
        else:
            for lease in self._leases:
                lease.forget()

    def _as_stored(self, response: Mapping[str, Any], turn: bytes, note: Mapping[str, bytes] = {}) -> Change:
        responses, link = self._sessions.responses, replace(self._link, inputs=len(self._inputs))
        family = self._chain.family if self._chain else family_of(self._owner, link)
        values = {"turn": turn, "family": family.encode(), "owner": self._owner.encode(), **note}
        return responses.change(responses.folder(self._owner, response["id"]), response, link, values)

    def _beside_the_response(self, folder: str, noted: tuple[str, Note, list[int]] | None) -> list[Change]:
        if self._chain:
            return self._sessions.conversations.renewing(self._conversation) if self._conversation else []
        if noted and not self._conversation:
            # Its client may chain from it, or resend it: only the next request will tell.
            return self.notebook.pointing(noted[0], (folder, f"note:{self._link.version}"))
        return []

    async def _filed(
        self, noted: tuple[str, Note, list[int]] | None, response: Mapping[str, Any] | None
    ) -> tuple[dict[str, bytes], dict[str, bytes], dict[str, bytes]]:
        """What the note adds to the conversation, to the response, and to the response's family.

        Ids are kept where deleting any turn that they spell out will delete them too.
        """
        if not noted:
            return {}, {}, {}
        await self.notebook.prepare(noted[1])
        version = f":{self._link.version}"
        if self._lock and self._conversation:
            number = f":{self._conversation.head.entries}"
            notes = self.notebook.entries(*noted, self._conversation.folder, number)
            return notes, {f"note{version}": notes[f"note{number}"]}, {}
        if self._chain and not (self._entries and self.notebook.extends(self._entries[-1].note, noted[2])):
            ids = self.notebook.entries(*noted, self._chain.family, version)
            return {}, {f"note{version}": ids.pop(f"note{version}")}, ids
        assert response is not None
        folder = self._sessions.responses.folder(self._owner, response["id"])
        return {}, self.notebook.entries(*noted, folder, version), {}

    async def _unless_deleted_since(self, ids: Mapping[str, bytes], outdated: bool) -> Write:
        """Put `ids` in the family's folder, unless a turn that they may spell out has gone meanwhile."""
        if not (ids and self._chain and self._chain.edition):
            return Write()
        place, edition = (self._chain.family, "edition"), self._chain.edition
        if outdated and await self._sessions.store.read([place]) != [edition]:
            return Write()
        return Write([Change(place[0], put=ids, ttl=self._sessions.settings.store_ttl)], {place: edition})

    def _joining(self, outputs: Sequence[Item]) -> Sequence[Item]:
        last = (self._inputs or self.history or [{}])[-1]
        if self._continues and last.get("role") == "assistant" and outputs[0]["type"] == "message":
            return [{**outputs[0], "id": last["id"]}, *outputs[1:]]
        return outputs

    async def close(self) -> None:
        for lease in self._leases:
            await lease.give_up()
