"""Telling apart the notes that share a key.

A key covers only the parts of a reply that every client resends. So the replies of an RL group often share a
key: they make the same call after different reasoning. Such replies are *siblings*. When a note is written,
`with_likeness` adds hashes of the other parts. `recognise` compares those with whatever the client did
resend:

- The id of a call or an item identifies its sibling. Clients also make up ids, so an unknown id proves
  nothing. But if it has the form of the server's own ids, then the reply's note is missing.
- Reasoning may be left out. If it is resent and differs, the reply is another sibling or was edited.
- The earlier replies are recognised first. A note fits only if it followed the same previous reply.

If several siblings still fit and would give different prompts, none is chosen.

The first release stored no likeness, and kept only the newest sibling. A note that it wrote is trusted if its
ids decode to a text that contains the resent reasoning.
"""

import hashlib
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import takewhile
from typing import TypeVar

from turnstile.history.messages import Message, reasoning_of
from turnstile.history.notes import Likeness, Note, ReadOnlyNotes, decisive_ids
from turnstile.history.policy import Fallback
from turnstile.history.profile import Profile

_T = TypeVar("_T")
Decode = Callable[[list[int]], str]

_RANDOM_ID = re.compile(r"(\D{0,32}[-_])([0-9a-f]{16,})")
_OWN_ITEM_ID = re.compile(r"[a-z]+_[0-9a-f]{16}(_.+)?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ItemIds:
    """The ids of the Responses items behind a transcript. Chat messages have no field for them."""

    all: Collection[str] = ()
    by_reply: Sequence[Collection[str]] = ()
    """For each reply, the ids that the client sent with it. Empty unless the client resent every reply."""


@dataclass(slots=True)
class Recognised:
    """What is known of a transcript's replies. Each mapping is indexed by the key of the reply."""

    notes: dict[str, Note] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    """The names under which `Notes.find` gave these notes."""
    missing: dict[str, Fallback] = field(default_factory=dict)
    """For each reply that has no note here, the reason."""


async def recognise(
    messages: Sequence[Message],
    replies: Mapping[str, range],
    notes: ReadOnlyNotes,
    item_ids: ItemIds,
    profile: Profile,
    fingerprint: str | None,
    decode: Decode | None = None,
) -> Recognised:
    """Find the note of each reply.

    Without a `fingerprint` the prompt will not be built from ids, so siblings need only agree on their stop
    words.
    """
    by_key: dict[str, dict[str, Note]] = defaultdict(dict)
    for name, note in (await notes.find(list(replies))).items():
        by_key[name.partition("/")[0]][name] = note
    items, recognised = set(map(_digest, item_ids.all)), Recognised()
    is_aligned = len(replies) == len(item_ids.by_reply)
    named = dict(zip(replies, item_ids.by_reply, strict=True)) if is_aligned else {}
    parents: dict[str, bool] = {}
    for key, resent in zip(replies, _as_resent(messages, replies.values()), strict=True):
        siblings = by_key[key]
        has_own_items = any(map(_OWN_ITEM_ID.fullmatch, named.get(key, ())))
        fitting = _fitting(siblings, resent, items, parents, has_own_items=has_own_items)
        parents = {note.likeness.name: name in fitting for name, note in siblings.items() if note.likeness}
        if fingerprint is not None and any(_was_sampled_with(fingerprint, note) for note in fitting.values()):
            fitting = _where(fitting, lambda note: note.lost or _was_sampled_with(fingerprint, note))
        usable = [name for name, note in fitting.items() if not note.lost]
        if not usable:
            recognised.missing[key] = Fallback.NO_NOTE
        elif len(fitting) > 1 and not await _agree(fitting, notes, profile, sampled=fingerprint is not None):
            recognised.missing[key] = Fallback.AMBIGUOUS
        else:
            recognised.names[key], recognised.notes[key] = usable[-1], fitting[usable[-1]]
    if fingerprint and decode:
        thoughts = {key: _thought(messages, reply) for key, reply in replies.items() if by_key[key]}
        await _check_first_release(recognised, thoughts, notes, decode)
    return recognised


async def _check_first_release(
    recognised: Recognised, thoughts: Mapping[str, str], notes: ReadOnlyNotes, decode: Decode
) -> None:
    """Check the note that the prompt would be built on, if the first release wrote it.

    If its ids lack any of the resent reasoning, it is a sibling's note. Then every note of the first release
    that has ids is treated as missing.
    """
    unchecked = _where(recognised.notes, lambda note: note.sample is not None and note.likeness is None)
    base = next(reversed(recognised.notes), None)
    if base is None or base not in unchecked or not any(thoughts.values()):
        return
    text = decode(await notes.ids(recognised.names[base]) or [])
    earlier = takewhile(lambda key: key != base, thoughts)
    if not all(_spells_out(text, thoughts[key]) for key in (*earlier, base)):
        for key in unchecked:
            del recognised.notes[key], recognised.names[key]
            recognised.missing[key] = Fallback.NO_NOTE


def with_likeness(
    note: Note,
    ids: Sequence[int],
    messages: Sequence[Message],
    replies: Mapping[str, range],
    earlier: Mapping[str, Note],
    item_ids: Iterable[str] = (),
) -> Note:
    """`note`, which is for the last of the `replies`, with its likeness added.

    `earlier` holds the notes that were recognised when the reply's prompt was built. Siblings that are given
    the same `ids` here are interchangeable.
    """
    *_, seen = _as_resent(messages, replies.values())
    *before, key = replies
    parent = earlier.get(before[-1], Note()).likeness if before else None
    likeness = replace(
        seen,
        tokens=_ids_digest(ids),
        stop_word=_stop_word_digest(note),
        ids=(*seen.ids, *map(_digest, item_ids)),
        parent=parent.name if parent else "",
    )
    return replace(note, likeness=replace(likeness, name=_digest(key, astuple(note), astuple(likeness))))


def _as_resent(messages: Sequence[Message], replies: Iterable[range]) -> Iterator[Likeness]:
    """The likeness of each reply, with only those fields set that can be read from the messages."""
    earlier_reasoning = earlier_calls = ""
    for number, reply in enumerate(replies):
        parts, thought = messages[reply.start : reply.stop], _thought(messages, reply)
        calls = [str(call["id"]) for part in parts for call in part.get("tool_calls") or () if call.get("id")]
        random = _RANDOM_ID.fullmatch(calls[0]) if calls else None
        seen = Likeness(
            reasoning=thought and _digest(thought),
            ids=tuple(map(_digest, calls)),
            id_form=f"{random[1]}{len(random[2])}" if random else "",
            earlier_reasoning=earlier_reasoning,
            earlier_calls=earlier_calls,
        )
        yield seen
        if thought:
            earlier_reasoning = _digest(earlier_reasoning, number, seen.reasoning)
        if calls:
            earlier_calls = _digest(earlier_calls, number, seen.ids)


def _thought(messages: Sequence[Message], reply: range) -> str:
    return "".join(map(reasoning_of, messages[reply.start : reply.stop])).strip()


def _fitting(
    siblings: Mapping[str, Note],
    resent: Likeness,
    items: set[str],
    parents: Mapping[str, bool],
    *,
    has_own_items: bool,
) -> dict[str, Note]:
    """The siblings that the `resent` reply could be.

    `items` holds the hashes of the transcript's item ids. `parents` says, for each sibling of the previous
    reply, whether it fitted. `has_own_items` says that this reply came with an item id of the form that the
    server makes.
    """
    known = {name: note.likeness for name, note in siblings.items() if note.likeness}
    if has_own_items:
        # Some parsers number their calls, so siblings can share a call's id. Only a random id is evidence.
        random_calls = resent.ids if resent.id_form else ()
        known = _where(known, lambda its: any(id_ in items or id_ in random_calls for id_ in its.ids))
    shared = {name: sum(id_ in items or id_ in resent.ids for id_ in its.ids) for name, its in known.items()}
    if most := max(shared.values(), default=0):
        known = {name: its for name, its in known.items() if shared[name] == most}
    elif resent.id_form:
        known = _where(known, lambda its: its.id_form != resent.id_form)
    known = _where(known, lambda its: resent.reasoning in ("", its.reasoning))
    known = _where(known, lambda its: _follows(its, resent, parents))
    if resent.earlier_calls:  # Even call ids that the client made up can tell its episodes apart.
        known = _where(known, lambda its: its.earlier_calls == resent.earlier_calls) or known
    # A note of the first release has no likeness. It fits unless an id or the reasoning has identified
    # another sibling.
    is_settled = most or (known and resent.reasoning)
    return {
        name: note for name, note in siblings.items() if name in known or not (note.likeness or is_settled)
    }


def _follows(note: Likeness, resent: Likeness, parents: Mapping[str, bool]) -> bool:
    """Whether the reply of this `note` came after the same replies as the `resent` one does."""
    if note.parent in parents:
        return parents[note.parent]
    return resent.earlier_reasoning in ("", note.earlier_reasoning)


def _was_sampled_with(fingerprint: str, note: Note) -> bool:
    return note.sample is not None and note.sample.fingerprint == fingerprint


def _spells_out(text: str, thought: str) -> bool:
    """Whether `text` contains `thought`, ending at the end of a word: `Plan 1` must not match `Plan 12`."""
    return not thought or any(not after[:1].isalnum() for after in text.split(thought)[1:])


async def _agree(
    siblings: Mapping[str, Note], notes: ReadOnlyNotes, profile: Profile, *, sampled: bool
) -> bool:
    """Whether all these siblings would give the same prompt."""
    outcomes = set()
    for name, note in siblings.items():
        if note.likeness:
            outcomes.add((note.likeness.stop_word, sampled and note.likeness.tokens))
        else:
            ids = await notes.ids(name) if sampled and note.sample else None
            outcomes.add(
                (
                    _stop_word_digest(note),
                    sampled and _ids_digest(decisive_ids(note, ids, profile) if ids else ()),
                )
            )
    return len(outcomes) == 1


def _ids_digest(ids: Sequence[int]) -> str:
    return hashlib.sha256(array("I", ids)).hexdigest()[:16]


def _stop_word_digest(note: Note) -> str:
    return note.stop_word and _digest(note.stop_word, note.spelled)


def _where(values: Mapping[str, _T], holds: Callable[[_T], bool]) -> dict[str, _T]:
    return {name: value for name, value in values.items() if holds(value)}


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
