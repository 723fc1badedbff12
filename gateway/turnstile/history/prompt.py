"""From a resent transcript to the prompt that the history policy asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from turnstile.history import closers, sampled, truncation
from turnstile.history.messages import Message, ending_of, has_media, with_ending, with_markup
from turnstile.history.notes import Note, ReadOnlyNotes
from turnstile.history.policy import Fallback, Policy, StopWords, Tokens
from turnstile.history.profile import Profile
from turnstile.history.siblings import Decode, ItemIds, Recognised, recognise
from turnstile.history.template import Template
from turnstile.history.transcript import reply_keys
from turnstile.history.truncation import Window


@dataclass(frozen=True, slots=True)
class Base:
    """The earlier turn whose ids a prompt begins with."""

    name: str
    """The name under which `Notes.find` gave its note."""
    note: Note
    tokens: int
    """How many of its ids the prompt begins with. What follows them was tokenized afresh."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt, as ids, as text or as messages.

    If it has neither `text` nor `ids`, the template renders `messages` as it would in stock vLLM.
    """

    messages: Sequence[Message]
    text: str | None = None
    ids: list[int] | None = None
    fallback: Fallback | None = None
    dropped: int = 0
    """How many of the oldest turns were dropped."""
    dropped_steps: int = 0
    """How many steps were dropped from the remaining turns."""
    base: Base | None = None
    notes: Mapping[str, Note] = field(default_factory=dict)
    """The notes of the earlier replies that were recognised, by their keys."""


@dataclass(frozen=True, slots=True)
class Memory:
    """Where the earlier turns of this conversation were noted."""

    notes: ReadOnlyNotes
    scope: str
    fingerprint: str
    item_ids: ItemIds = field(default_factory=ItemIds)
    decode: Decode | None = None
    """Decodes ids, to check a note of the first release. Given only if the client resent the transcript."""


def repair(messages: Sequence[Message], profile: Profile) -> tuple[list[Message], int]:
    """The messages with no marker left at the end of a reply, and how many markers were removed."""
    repaired, total = list(messages), 0
    for index, message in enumerate(messages):
        if message.get("role") == "assistant":
            text, count = profile.without_leftovers(ending_of(message))
            if count:
                repaired[index] = with_ending(message, text)
                total += count
    return repaired, total


async def build(
    messages: Sequence[Message],
    policy: Policy,
    profile: Profile,
    template: Template,
    memory: Memory | None = None,
    window: Window | None = None,
) -> Prompt:
    """Build the prompt that `policy` asks for, or the nearest one that is possible.

    `messages` must have been through `repair`, and a policy that needs notes must be given a `memory`. With a
    `window`, the oldest turns and steps are dropped until the rest fit it.
    """
    alternation = profile.alternation
    template = alternation.around(template)
    builder = _Builder(policy, profile, template, memory)
    # Notes are keyed by the messages as the client sent them, so the order of roles is mended only in what is
    # rendered.
    replies, known = await builder.recall(messages)
    prompt = await builder.under_policy(messages, replies, known, window)
    unbuilt = prompt.text is None and prompt.ids is None
    if unbuilt and alternation.needs_filler(prompt.messages) and not has_media(prompt.messages):
        prompt = replace(prompt, text=await template.render(prompt.messages))
    return replace(prompt, messages=alternation.mended(prompt.messages), notes=known.notes)


@dataclass(frozen=True, slots=True)
class _Builder:
    """The stages of `build`, and the arguments that they share."""

    policy: Policy
    profile: Profile
    template: Template
    memory: Memory | None

    async def recall(self, messages: Sequence[Message]) -> tuple[dict[str, range], Recognised]:
        """The replies that should have a note, by their keys, and the notes that were found for them."""
        memory = self.memory
        if not (memory and (replies := reply_keys(memory.scope, messages))):
            return {}, Recognised()
        fingerprint = memory.fingerprint if self.policy.tokens is Tokens.SAMPLED else None
        known = await recognise(
            messages, replies, memory.notes, memory.item_ids, self.profile, fingerprint, memory.decode
        )
        *_, last = replies
        is_open = self.template.continues and messages[-1].get("role") == "assistant"
        if is_open and known.missing.get(last) is Fallback.NO_NOTE:
            # The caller wrote this start of a reply for the model to continue, so it never had a note.
            del replies[last], known.missing[last]
        return replies, known

    async def under_policy(
        self, messages: Sequence[Message], replies: dict[str, range], known: Recognised, window: Window | None
    ) -> Prompt:
        fallback = None
        if self.memory and replies:
            if self.policy.stop_words is StopWords.KEEP:
                messages = _with_stop_words(messages, replies, known.notes)
                fallback = next(reversed(known.missing.values()), None)
            if self.policy.tokens is Tokens.SAMPLED:
                extended = await self._extend(messages, replies, known, self.memory)
                if extended.ids is not None and not (window and len(extended.ids) > window.room):
                    return extended
                fallback = extended.fallback if extended.ids is None else Fallback.TRUNCATED

        prompt = Prompt(messages, fallback=fallback)
        if window:
            kept = await truncation.shorten(messages, window, truncation.measure_with(self.template, window))
            prompt = replace(prompt, messages=kept.messages, dropped=kept.turns, dropped_steps=kept.steps)
        closer = closers.closer_under(self.policy.stop_words, self.profile)
        if closer == self.profile.layout.closer:
            return prompt
        text = await closers.render(self.template, prompt.messages, self.profile, closer)
        return replace(prompt, text=text, fallback=Fallback.TEMPLATE if text is None else fallback)

    async def _extend(
        self, messages: Sequence[Message], replies: dict[str, range], known: Recognised, memory: Memory
    ) -> Prompt:
        """Build on the ids of the latest reply that has usable ones.

        If that is not the last reply, the prompt's `fallback` says why. If no ids can be used, the prompt has
        none.
        """
        obstacle = None
        for key, reply in reversed(replies.items()):
            note = known.notes.get(key, Note())
            sample = note.sample
            if sample is None or sample.fingerprint != memory.fingerprint:
                reason = Fallback.CHANGED if sample else known.missing.get(key, Fallback.NO_NOTE)
                obstacle = obstacle or reason
                continue
            ids = await memory.notes.ids(known.names[key])
            if ids is None:
                return Prompt(messages, fallback=obstacle or Fallback.NO_NOTE)
            after = await sampled.text_after(self.template, messages, reply, self.profile, sample.last_token)
            if after is None:
                return Prompt(messages, fallback=Fallback.TEMPLATE)
            prefix = sample.kept if self.policy.stop_words is StopWords.KEEP else sample.shown
            ids = await sampled.extend(self.template, ids[: prefix.tokens], prefix.rest + after, self.profile)
            return Prompt(
                messages,
                ids=ids,
                fallback=obstacle,
                dropped=sample.dropped,
                dropped_steps=note.dropped_steps,
                base=Base(known.names[key], note, prefix.tokens),
            )
        return Prompt(messages, fallback=obstacle)


def _with_stop_words(
    messages: Sequence[Message], replies: dict[str, range], notes: dict[str, Note]
) -> list[Message]:
    """The messages, with each hidden stop word put back at the end of its reply."""
    kept = list(messages)
    for key, note in notes.items():
        last = replies[key][-1]
        if note.spelled:
            kept[last] = with_ending(kept[last], ending_of(kept[last]) + note.stop_word)
        elif note.stop_word:
            kept[last] = with_markup(kept[last], note.stop_word)
    return kept
