"""What a stored turn follows: a conversation, a chain of responses, or nothing."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from turnstile.errors import NotFound, StoreFull
from turnstile.sessions.conversations import Conversation
from turnstile.sessions.entries import Entry
from turnstile.sessions.families import Link, family_of
from turnstile.sessions.leases import Lease
from turnstile.sessions.notebook import Notebook
from turnstile.sessions.responses import Chain
from turnstile.sessions.sessions import Sessions
from turnstile.sessions.stores import Change


@dataclass(frozen=True, slots=True)
class Past:
    """The history that a turn has loaded, and what its commit needs to know about that history."""

    sessions: Sessions
    owner: str
    notebook: Notebook
    entries: Sequence[Entry] = ()
    link: Link = field(default_factory=Link)
    """The link to store with the turn's own response."""
    conversation: Conversation | None = None
    """The conversation that the turn is on, or that its chain began in."""
    lock: Lease | None = None
    """The conversation's lock, if the turn adds to that conversation."""
    chain: Chain | None = None

    @classmethod
    async def of_conversation(
        cls, sessions: Sessions, owner: str, conversation_id: str, lock: Lease | None
    ) -> "Past":
        conversation = await sessions.conversations.load(owner, conversation_id)
        entries = conversation.entries
        notebook = sessions.notebook(entries, epoch=conversation.epoch)
        link = Link(conversation=(conversation_id, len(entries)))
        return cls(sessions, owner, notebook, entries, link, conversation, lock)

    @classmethod
    async def of_response(cls, sessions: Sessions, owner: str, response_id: str) -> "Past":
        chain = await sessions.responses.chain(owner, response_id)
        entries, conversation = chain.entries, None
        if chain.next.conversation:
            conversation_id, count = chain.next.conversation
            with suppress(NotFound, StoreFull):
                conversation = await sessions.conversations.load(owner, conversation_id)
                entries = [*conversation.entries[:count], *entries]
                await sessions.store.write(sessions.conversations.renewing(conversation))
        epoch = chain.edition or object(), conversation and conversation.epoch
        notebook = sessions.notebook(entries, epoch=epoch)
        return cls(sessions, owner, notebook, entries, chain.next, conversation, chain=chain)

    @property
    def family(self) -> str:
        return self.chain.family if self.chain else family_of(self.owner, self.link)

    def followed_by(self, response: Mapping[str, Any], inputs: int, values: Mapping[str, bytes]) -> Change:
        """The change that stores `response` as the next turn, with these other `values` in its folder.

        `inputs` is how many of the turn's items were its input.
        """
        responses, link = self.sessions.responses, replace(self.link, inputs=inputs)
        values = {**values, "family": self.family.encode(), "owner": self.owner.encode()}
        return responses.change(responses.folder(self.owner, response["id"]), response, link, values)
