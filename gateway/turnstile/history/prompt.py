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
    """Under which `Notes.find` gave its note."""
    note: Note
    tokens: int
    """How many of its ids the prompt begins with. What follows them was tokenized afresh."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """With neither `text` nor `ids`, the template renders `messages` as it would without us."""

    messages: Sequence[Message]
    text: str | None = None
    ids: list[int] | None = None
    fallback: Fallback | None = None
    dropped: int = 0
    """How many of the oldest turns were left out."""
    dropped_steps: int = 0
    """And how many steps of the turns that stayed."""
    base: Base | None = None
    notes: Mapping[str, Note] = field(default_factory=dict)
    """Of the earlier replies that were recognised, by their keys."""


@dataclass(frozen=True, slots=True)
class Memory:
    """Where the earlier turns of this conversation were noted."""

    notes: ReadOnlyNotes
    scope: str
    fingerprint: str
    item_ids: ItemIds = field(default_factory=ItemIds)
    decode: Decode | None = None
    """For a transcript that the client resent, to check a note of the first release against it."""


def repair(messages: Sequence[Message], profile: Profile) -> tuple[list[Message], int]:
    """The messages with no marker left at the end of a reply, and how many were dropped."""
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
    """`messages` have been through `repair`. A policy that needs notes needs a `memory`.

    With a `window`, the oldest turns and steps are dropped until the rest fit it.
    """
    alternation = profile.alternation
    template = alternation.around(template)
    # Notes are keyed by the messages that the client sent, so those are mended only for rendering.
    replies, known = await _recall(messages, policy, profile, template, memory)
    prompt = await _under_policy(messages, replies, known, policy, profile, template, memory, window)
    unbuilt = prompt.text is None and prompt.ids is None
    if unbuilt and alternation.needs_filler(prompt.messages) and not has_media(prompt.messages):
        prompt = replace(prompt, text=await template.render(prompt.messages))
    return replace(prompt, messages=alternation.mended(prompt.messages), notes=known.notes)


async def _recall(
    messages: Sequence[Message], policy: Policy, profile: Profile, template: Template, memory: Memory | None
) -> tuple[dict[str, range], Recognised]:
    """The replies that should have a note, and what is known of them."""
    if not (memory and (replies := reply_keys(memory.scope, messages))):
        return {}, Recognised()
    fingerprint = memory.fingerprint if policy.tokens is Tokens.SAMPLED else None
    known = await recognise(
        messages, replies, memory.notes, memory.item_ids, profile, fingerprint, memory.decode
    )
    *_, last = replies
    is_open = template.continues and messages[-1].get("role") == "assistant"
    if is_open and known.missing.get(last) is Fallback.NO_NOTE:
        # The caller's own opening words were never a turn, so no note is missing.
        del replies[last], known.missing[last]
    return replies, known


async def _under_policy(
    messages: Sequence[Message],
    replies: dict[str, range],
    known: Recognised,
    policy: Policy,
    profile: Profile,
    template: Template,
    memory: Memory | None,
    window: Window | None,
) -> Prompt:
    fallback = None
    if memory and replies:
        if policy.stop_words is StopWords.KEEP:
            messages = _with_stop_words(messages, replies, known.notes)
            fallback = next(reversed(known.missing.values()), None)
        if policy.tokens is Tokens.SAMPLED:
            extended = await _extend(messages, replies, known, policy, profile, template, memory)
            if extended.ids is not None and not (window and len(extended.ids) > window.room):
                return extended
            fallback = extended.fallback if extended.ids is None else Fallback.TRUNCATED

    prompt = Prompt(messages, fallback=fallback)
    if window:
        kept = await truncation.shorten(messages, window, truncation.measure_with(template, window))
        prompt = replace(prompt, messages=kept.messages, dropped=kept.turns, dropped_steps=kept.steps)
    if (closer := closers.closer_under(policy.stop_words, profile)) == profile.layout.closer:
        return prompt
    text = await closers.render(template, prompt.messages, profile, closer)
    return replace(prompt, text=text, fallback=Fallback.TEMPLATE if text is None else fallback)


def _with_stop_words(
    messages: Sequence[Message], replies: dict[str, range], notes: dict[str, Note]
) -> list[Message]:
    kept = list(messages)
    for key, note in notes.items():
        last = replies[key][-1]
        if note.spelled:
            kept[last] = with_ending(kept[last], ending_of(kept[last]) + note.stop_word)
        elif note.stop_word:
            kept[last] = with_markup(kept[last], note.stop_word)
    return kept


async def _extend(
    messages: Sequence[Message],
    replies: dict[str, range],
    known: Recognised,
    policy: Policy,
    profile: Profile,
    template: Template,
    memory: Memory,
) -> Prompt:
    """Branch from the last reply whose ids are known. If that is not the very last, say why too."""
    obstacle = None
    for key, reply in reversed(replies.items()):
        note = known.notes.get(key, Note())
        sample = note.sample
        if sample is None or sample.fingerprint != memory.fingerprint:
            obstacle = obstacle or (Fallback.CHANGED if sample else known.missing.get(key, Fallback.NO_NOTE))
            continue
        ids = await memory.notes.ids(known.names[key])
        if ids is None:
            return Prompt(messages, fallback=obstacle or Fallback.NO_NOTE)
        after = await sampled.text_after(template, messages, reply, profile, sample.last_token)
        if after is None:
            return Prompt(messages, fallback=Fallback.TEMPLATE)
        prefix = sample.kept if policy.stop_words is StopWords.KEEP else sample.shown
        extended = await sampled.extend(template, ids[: prefix.tokens], prefix.rest + after, profile)
        return Prompt(
            messages,
            ids=extended,
            fallback=obstacle,
            dropped=sample.dropped,
            dropped_steps=note.dropped_steps,
            base=Base(known.names[key], note, prefix.tokens),
        )
    return Prompt(messages, fallback=obstacle)
