"""What the server knows of a finished turn and its client does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from turnstile.history.profile import Profile
from turnstile.stops.reply import Prefix, Reply


@dataclass(frozen=True, slots=True)
class Sample:
    """How to read a turn's ids, which are its prompt's followed by its reply's."""

    fingerprint: str
    """Of the tokenizer, the template, and the tools and arguments that went into the prompt."""
    shown: Prefix
    kept: Prefix
    """The ids that history holds without the stop word, and with it."""
    last_token: int | None
    """The token with which the model ended its turn, if it did."""
    dropped: int = 0
    """How many of the oldest turns its prompt had left out."""


@dataclass(frozen=True, slots=True)
class Likeness:
    """What tells a turn from others with the same key. It holds hashes, and no text."""

    name: str = ""
    """Equal for two notes only if nothing tells them apart."""
    tokens: str = ""
    stop_word: str = ""
    reasoning: str = ""
    ids: tuple[str, ...] = ()
    """Of its calls and items, as the client saw them."""
    id_form: str = ""
    """The prefix and length of its calls' ids, if those are random."""
    parent: str = ""
    """The name of the note that the reply before it was recognised by."""
    earlier_reasoning: str = ""
    earlier_calls: str = ""
    """All the reasoning, and all the ids of calls, that its request had resent."""


@dataclass(frozen=True, slots=True)
class Note:
    stop_word: str = ""
    """The caller's stop, if it was hidden and is not one that the template writes anyway."""
    sample: Sample | None = None
    spelled: bool = False
    """Whether the stop word reads as a control token, and the model wrote it in ordinary ones."""
    likeness: Likeness | None = None
    lost: bool = False
    """Whether only its likeness is left, which keeps a sibling from being taken for it."""
    dropped_steps: int = 0
    """How many steps its prompt had left out. The first release cannot read a `Sample` with a new field."""


class ReadOnlyNotes(Protocol):
    async def find(self, keys: Sequence[str]) -> dict[str, Note]:
        """Every note under these keys, oldest first, by name: its key, or among siblings `key/anything`."""

    async def ids(self, key: str) -> list[int] | None:
        """The ids of a note that `find` gave under this name; None if they have expired since."""


class Notes(ReadOnlyNotes, Protocol):
    async def write(self, key: str, note: Note, ids: list[int]) -> None: ...


def note_of(
    reply: Reply, text: str, prompt_length: int, profile: Profile, fingerprint: str | None, dropped: int = 0
) -> Note:
    """`text` is what the client saw. Without a `fingerprint`, the ids are not noted."""
    # A reply that was cut from outside, as by the token budget, knows of no ending.
    stop = reply.ending.stop if reply.ending else None
    hidden = reply.hidden_stop
    before = reply.before_stop()
    word, kept, last_token = hidden, reply.through_stop(), None
    if stop is None or profile.without_leftovers(text + hidden)[1]:
        # The template writes its own markers, so of a stop that ends in one only the rest is a word.
        head, markers = profile.without_leftovers(stop if isinstance(stop, str) else "")
        word = head if markers else ""
        kept = Prefix(before.tokens, before.rest + word)
        if reply.tokens and reply.tokens[-1] in profile.end.ids:
            last_token = reply.tokens[-1]
    sample = None
    if fingerprint is not None:
        shown = before if hidden else kept
        shown, kept = (Prefix(prompt_length + part.tokens, part.rest) for part in (shown, kept))
        sample = Sample(fingerprint, shown, kept, last_token, dropped)
    word = word if hidden else ""
    has_marker = any(marker in word for marker in reply.plan.vocabulary.added.values()) if word else False
    return Note(word, sample, has_marker and reply.spelled_stop)


def decisive_ids(note: Note, ids: list[int], profile: Profile) -> list[int]:
    """A turn's ids, without an end of turn that makes no difference to the next prompt.

    The closer replaces it. Only a marker from inside the closer says where in it the model left off.
    """
    sample = note.sample
    if sample is None or sample.last_token is None or sample.kept.tokens == len(ids):
        return ids
    inside = {marker.id for marker in profile.end_of_turn if profile.closer.find(marker.text) > 0}
    return ids if sample.last_token in inside else ids[:-1]
