"""The one write that stores a finished turn.

Ids are kept where deleting any turn that they spell out will delete them too: with the conversation, with
the response if they spell out only its own turn, and otherwise with its family. The same goes for the whole
prompt, which a response holds as `input_messages` if its request asked for that.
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
    """What is kept in each folder besides the turn's items."""

    conversation: Mapping[str, bytes] = field(default_factory=dict)
    response: Mapping[str, bytes] = field(default_factory=dict)
    family: Mapping[str, bytes] = field(default_factory=dict)

    def with_prompt(self, past: Past, messages: object) -> "_Filed":
        name = f"prompt:{past.link.version}"
        response = {**self.response, "prompt": encode([past.family, name])}
        return replace(self, response=response, family={**self.family, name: encode(messages)})


@dataclass(frozen=True, slots=True)
class Commit:
    past: Past
    entry: Callable[..., bytes]
    """`Entry.encode`, given all but where the copies of the turn are."""
    inputs: int
    noted: Noted | None
    response: Mapping[str, Any] | None
    """None unless it is to be stored."""
    background: Background | None
    recorded: tuple[Claim, Result] | None

    async def make(self) -> bool:
        """False if the conversation was deleted while the turn ran, so that nothing of it is kept."""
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
            # An announced response has its folder already, and its events are there.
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
                write += own + await self._beside(folder)
            write += await self._to_the_family(filed.family, outdated)
            if self.background:
                write += await self.background.ending(outdated)
            elif folder:
                write += await sessions.responses.replacing(folder, outdated)
            if self.recorded:
                write += await self.recorded[0].recording(self.recorded[1], outdated)
            return replace(write, changes=[replace(change, essential=True) for change in write.changes])

        try:
            # A finished reply is worth waiting for the store.
            await settle(sessions.store, plan, sessions.settings.commit_time, insist=True)
        except NotFound:
            if self.background:
                await self.background.withdraw()
            return False
        except StoreFull:
            sessions.room.in_doubt = True
            raise
        return True

    async def _filed(self) -> _Filed:
        past, notebook, noted = self.past, self.past.notebook, self.noted
        if not noted:
            return _Filed()
        if past.conversation or past.chain:  # No resent transcript leads to this note.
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

    async def _beside(self, response: str) -> Write:
        past = self.past
        if past.chain:
            return Write(past.sessions.conversations.renewing(past.conversation) if past.conversation else [])
        if self.noted and not past.conversation:
            # Its client may chain from it, or resend it: only the next request will tell.
            return await past.notebook.listing(*self.noted[:2], (response, f"note:{past.link.version}"))
        return Write()

    async def _to_the_family(self, values: Mapping[str, bytes], outdated: bool) -> Write:
        """Unless a turn that they may spell out has been deleted meanwhile, which a lock rules out."""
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
