"""Notes: what the server remembers of a reply, for a client that will resend only its visible part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from turnstile.history.profile import Profile
from turnstile.stops.reply import Prefix, Reply


@dataclass(frozen=True, slots=True)
class Sample:
    """How to read a turn's ids, which are its prompt's followed by its reply's."""

    fingerprint: str
    """A hash of the tokenizer, the template, and the tools and arguments that went into the prompt."""
    shown: Prefix
    """The start of the ids that history holds by default. It lacks a stop word that was hidden."""
    kept: Prefix
    """The start of the ids that history holds under `keep`. It includes the stop word."""
    last_token: int | None
    """The token with which the model ended its turn, if it did."""
    dropped: int = 0
    """How many of the oldest turns were dropped from its prompt."""


@dataclass(frozen=True, slots=True)
class Likeness:
    """What tells a reply from its siblings, which have the same key. It holds hashes, and no text."""

    name: str = ""
    """A hash of the whole note. It is equal for two notes only if nothing tells them apart."""
    tokens: str = ""
    stop_word: str = ""
    reasoning: str = ""
    ids: tuple[str, ...] = ()
    """A hash of the id of each of the reply's calls and items, as the client saw them."""
    id_form: str = ""
    """The prefix and length of its calls' ids, if those are random."""
    parent: str = ""
    """The `name` in the note that the previous reply was recognised by."""
    earlier_reasoning: str = ""
    """A hash of all the reasoning that the reply's request had resent."""
    earlier_calls: str = ""
    """A hash of all the ids of calls that the reply's request had resent."""


@dataclass(frozen=True, slots=True)
class Note:
    stop_word: str = ""
    """The caller's stop, if it was hidden and is not one that the template writes anyway."""
    sample: Sample | None = None
    spelled: bool = False
    """Whether the stop word contains the spelling of a control token, but was sampled as ordinary tokens."""
    likeness: Likeness | None = None
    lost: bool = False
    """Whether the note is gone but for its likeness, which keeps a sibling from being mistaken for it."""
    dropped_steps: int = 0
    """How many steps were dropped from its prompt.

    This belongs in `Sample`, but the first release cannot read a `Sample` that has a new field.
    """


class ReadOnlyNotes(Protocol):
    async def find(self, keys: Sequence[str]) -> dict[str, Note]:
        """Every note under these keys, oldest first, by its name.

        The name of a note is its key. Siblings share a key, so their names have the form `key/anything`.
        """

    async def ids(self, key: str) -> list[int] | None:
        """The ids of a note that `find` gave under this name; None if they have expired since."""


class Notes(ReadOnlyNotes, Protocol):
    async def write(self, key: str, note: Note, ids: list[int]) -> None: ...


def note_of(
    reply: Reply, text: str, prompt_length: int, profile: Profile, fingerprint: str | None, dropped: int = 0
) -> Note:
    """The note for a reply, of which the client saw `text`. Without a `fingerprint`, it has no `sample`."""
    # `reply.ending` is None if something outside `Reply` cut it, such as the token budget.
    stop = reply.ending.stop if reply.ending else None
    hidden = reply.hidden_stop
    before = reply.before_stop()
    word, kept, last_token = hidden, reply.through_stop(), None
    if stop is None or profile.without_leftovers(text + hidden)[1]:
        # The template writes its own closer. So if the stop ends in a marker, only the text before that
        # marker counts as the stop word.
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
    """The ids that decide the next prompt: all of a turn's ids, except an end of turn that has no effect.

    In the next prompt, the closer replaces the token that ended the turn. That token matters only if it is a
    marker from the middle or the end of the closer, because it then shows how much of the closer the model
    has written.
    """
    sample = note.sample
    if sample is None or sample.last_token is None or sample.kept.tokens == len(ids):
        return ids
    inside = {marker.id for marker in profile.end_of_turn if profile.closer.find(marker.text) > 0}
    return ids if sample.last_token in inside else ids[:-1]
