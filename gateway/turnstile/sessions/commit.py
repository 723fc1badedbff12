"""The one write that stores a finished turn.

A turn's token ids cover its whole prompt, so they can be decoded into the text of earlier turns. Deleting any
of those turns must therefore delete the ids too, and that decides which folder gets them:

- For a turn on a conversation, the conversation's.
- For a response whose stored ids contain no earlier turn, the response's own.
- For any other response, its family's (see `families`).

A request may ask for its whole prompt to be returned as `input_messages`. If that prompt contains earlier
stored turns, it goes to the family's folder for the same reason.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from turnstile.errors import NotFound, StoreFull
from turnstile.history.notes import Note
from turnstile.sessions.background import Background
from turnstile.sessions.codec import encode
from turnstile.sessions.past import Past
from turnstile.sessions.repeats import Claim, Result
from turnstile.sessions.stores import Change
from turnstile.sessions.writes import Write, settle

Noted = tuple[str, Note, list[int]]
"""A reply's key, its note and its ids."""


@dataclass(frozen=True, slots=True)
class _Filed:
    """The values to put in each folder, apart from the turn's items."""

    conversation: Mapping[str, bytes] = field(default_factory=dict)
    response: Mapping[str, bytes] = field(default_factory=dict)
    family: Mapping[str, bytes] = field(default_factory=dict)

    def with_prompt(self, past: Past, messages: object) -> "_Filed":
        """Add `input_messages` to the family's folder, and a pointer to them to the response's."""
        name = f"prompt:{past.link.version}"
        response = {**self.response, "prompt": encode([past.family, name])}
        return replace(self, response=response, family={**self.family, name: encode(messages)})


@dataclass(frozen=True, slots=True)
class Commit:
    """Everything that one finished turn stores. `make` writes it."""

    past: Past
    entry: Callable[..., bytes]
    """`Entry.encode` with the turn's content bound. The arguments `response`, `repeat` and `copies` remain.
    """
    inputs: int
    """How many of the entry's items are the request's input."""
    noted: Noted | None
    response: Mapping[str, Any] | None
    """The API object, or None if it is not to be stored."""
    background: Background | None
    recorded: tuple[Claim, Result] | None
    """The claim on the request's `Idempotency-Key`, and the result to record under that key."""

    async def make(self) -> bool:
        """Write the turn. Returns False, and keeps nothing, if the conversation was deleted meanwhile."""
        past, sessions, filed = self.past, self.past.sessions, await self._filed()
        own, folder, repeat, copies = Write(), None, None, 0
        if self.recorded:
            repeat, copies = self.recorded[0].folder, len(encode(self.recorded[1]))
        if response := self.response:
            turn = self.entry(copies=len(encode(response)) + len(encode(asdict(past.link))))
            if past.entries and response.get("input_messages"):
                filed = filed.with_prompt(past, response["input_messages"])
                response = {**response, "input_messages": None}
            change = past.followed_by(response, self.inputs, {"turn": turn, **filed.response})
            # A background response already has a folder, with its events in it, so do not clear that.
            change, folder = replace(change, clear=not self.background), change.folder
            copies += sum(map(len, [*change.put.values(), *filed.family.values()]))
            own = Write([change], witness={(folder, "response"): change.put["response"]})
        entry = self.entry(folder, repeat=repeat, copies=copies) if past.lock else b""

        async def plan(outdated: bool) -> Write:
            write = Write()
            if past.lock and past.conversation:
                write = await sessions.conversations.appending(
                    past.conversation, past.lock, entry, filed.conversation, outdated, copies
                )
            if folder:
                write += own + await self._along_with_response(folder)
            write += await self._to_the_family(filed.family, outdated)
            if self.background:
                write += await self.background.ending(outdated)
            elif folder:
                write += await sessions.responses.replacing(folder, outdated)
            if self.recorded:
                write += await self.recorded[0].recording(self.recorded[1], outdated)
            return replace(write, changes=[replace(change, essential=True) for change in write.changes])

        try:
            # Generating the reply again would be costly, so keep trying for a while if the store is down.
            await settle(sessions.store, plan, sessions.settings.commit_time, insist=True)
        except NotFound:
            if self.background:
                await self.background.withdraw()
            return False
        except StoreFull:
            sessions.room.was_full = True
            raise
        return True

    async def _filed(self) -> _Filed:
        """Encode the turn's note and ids, each for the folder that the module's header gives it."""
        past, notebook, noted = self.past, self.past.notebook, self.noted
        if not noted:
            return _Filed()
        if past.conversation or past.chain:
            # A likeness serves only to match a resent transcript, and none leads to this note.
            noted = noted[0], replace(noted[1], likeness=None), noted[2]
        await notebook.prepare(noted[1])
        version = f":{past.link.version}"
        if past.lock and past.conversation:
            number = f":{past.conversation.head.entries}"
            values = notebook.entries(*noted, past.conversation.folder, number)
            return _Filed(conversation=values, response={f"note{version}": values[f"note{number}"]})
        if past.chain and not (past.entries and notebook.extends(past.entries[-1].note, noted[2])):
            values = notebook.entries(*noted, past.chain.family, version)
            return _Filed(response={f"note{version}": values.pop(f"note{version}")}, family=values)
        assert self.response is not None
        folder = past.sessions.responses.folder(past.owner, self.response["id"])
        return _Filed(response=notebook.entries(*noted, folder, version))

    async def _along_with_response(self, response: str) -> Write:
        """What to write together with a stored response, whose folder is `response`."""
        past = self.past
        if past.chain:
            return Write(past.sessions.conversations.renewing(past.conversation) if past.conversation else [])
        if self.noted and not past.conversation:
            # We cannot know yet whether the client will chain from this response or resend it, so let a
            # resent transcript find its note too.
            key, note, _ = self.noted
            return await past.notebook.adding_pointer(key, note, (response, f"note:{past.link.version}"))
        return Write()

    async def _to_the_family(self, values: Mapping[str, bytes], outdated: bool) -> Write:
        """The write that puts `values` in the family's folder.

        The values may contain earlier turns, so they are left out if a member of the family has been deleted
        meanwhile. A turn on a conversation needs no such check, because its lock keeps deletions out.
        """
        past, sessions = self.past, self.past.sessions
        if not values:
            return Write()
        put = {**values, "owner": past.owner.encode()}
        write = Write([Change(past.family, put=put, ttl=sessions.settings.store_ttl)])
        if not past.chain:
            return write
        place, edition = (past.family, "edition"), past.chain.edition
        if not edition or (outdated and await sessions.store.read([place]) != [edition]):
            return Write()
        return write + Write(expect={place: edition})
