"""Making the note of a reply, from which a later turn's prompt is built."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from turnstile.errors import Unavailable
from turnstile.history.messages import Message, text_of
from turnstile.history.notes import decisive_ids, note_of
from turnstile.history.profile import Profile
from turnstile.history.prompt import Memory, Prompt, repair
from turnstile.history.siblings import ItemIds, with_likeness
from turnstile.history.transcript import loose_keys, reply_keys
from turnstile.inflight.engine import Choice
from turnstile.sessions.commit import Noted
from turnstile.sessions.items import Item, is_reply
from turnstile.sessions.notebook import Notebook


def item_ids(recalled: Sequence[Item], given: Sequence[Item]) -> ItemIds:
    """The ids of the items that the model wrote, among the stored items and the request's own.

    The store gives an id to an item that came without one. So the ids are grouped by reply, to show what the
    client sent with each, only if nothing was `recalled` from the store.
    """
    replies = [
        [item["id"] for item in items if isinstance(item.get("id"), str)]
        for by_the_model, items in groupby((*recalled, *given), is_reply)
        if by_the_model
    ]
    return ItemIds([id_ for reply in replies for id_ in reply], () if recalled else replies)


@dataclass(frozen=True, slots=True)
class NoteMaker:
    """Makes the note of each reply to one prompt."""

    notebook: Notebook
    memory: Memory
    profile: Profile
    transcript: Sequence[Message]
    prompt: Prompt
    with_ids: bool
    """Whether a note keeps the sampled token ids, as the policy `sampled` needs."""
    is_recorded: bool

    def note(self, choice: Choice, reply: Sequence[Message], response: Mapping[str, Any] | None) -> Noted:
        """`reply` and `response` are as the client saw them."""
        messages = self._ending_in(reply)
        *_, key = replies = reply_keys(self.memory.scope, messages)
        fingerprint = self.memory.fingerprint if self.with_ids else None
        text = "".join(map(text_of, reply))
        note = note_of(choice.reply, text, len(choice.prompt), self.profile, fingerprint, self.prompt.dropped)
        note = replace(note, dropped_steps=self.prompt.dropped_steps)
        ids = [*choice.prompt, *choice.reply.tokens] if note.sample else []
        items = [item["id"] for item in (response or {}).get("output", ()) if item.get("id")]
        # Two siblings give the same next prompt even if only one of them sampled its end of turn. But their
        # loss masks differ, so in a trajectory every id counts.
        decisive = ids if self.is_recorded else decisive_ids(note, ids, self.profile)
        return key, with_likeness(note, decisive, messages, replies, self.prompt.notes, items), ids

    async def write(self, noted: Noted, reply: Sequence[Message]) -> None:
        """Write the note of a turn that is not stored. A stored turn's note is part of its commit."""
        # The reply is valid without its note. The next turn will fall back, and report that.
        with suppress(Unavailable):
            await self.notebook.write(*noted, partial(loose_keys, self.memory.scope, self._ending_in(reply)))

    def _ending_in(self, reply: Sequence[Message]) -> list[Message]:
        return [*self.transcript, *repair(reply, self.profile)[0]]
