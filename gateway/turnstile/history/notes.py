"""What the server knows of a finished turn and its client does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from turnstile.history.profile import Profile
from turnstile.stops.endings import Cause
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
class Note:
    stop_word: str = ""
    """The caller's stop, if it was hidden and is not one that the template writes anyway."""
    sample: Sample | None = None


class Notes(Protocol):
    async def find(self, keys: Sequence[str]) -> dict[str, Note]: ...

    async def ids(self, key: str) -> list[int] | None:
        """The ids of a turn that `find` has returned with a sample; None if they have expired since."""

    async def write(self, key: str, note: Note, ids: list[int]) -> None: ...


def note_of(
    reply: Reply, text: str, prompt_length: int, profile: Profile, fingerprint: str | None, dropped: int = 0
) -> Note:
    """`text` is what the client saw. Without a `fingerprint`, the ids are not noted."""
    assert reply.ending is not None
    word = reply.hidden_stop
    is_word = reply.ending.cause is Cause.STOP and not profile.without_leftovers(text + word)[1]
    if fingerprint is None:
        return Note(word if is_word else "")
    kept = reply.through_stop() if is_word else reply.before_stop()
    shown = reply.before_stop() if word else kept
    ended = bool(reply.tokens) and reply.tokens[-1] in profile.end.ids and not is_word
    return Note(
        word if is_word else "",
        Sample(
            fingerprint,
            Prefix(prompt_length + shown.tokens, shown.rest),
            Prefix(prompt_length + kept.tokens, kept.rest),
            reply.tokens[-1] if ended else None,
            dropped,
        ),
    )
