"""Which control tokens stay text, under each value of `escape_control_tokens`.

    value    in a request's text                     but left as tokens in the content of a reply
    turns    those that open or close a turn         none
    all      every control token                     the others that decoding shows, such as `</think>`
    none     none

A client sees such a visible token in a reply, and sends it back. The model wrote it as a token, and
templates look for it there, to take the reasoning out.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from turnstile.escaping.marks import Spellings
from turnstile.history.profile import Profile
from turnstile.vocabulary import Vocabulary


class Escape(StrEnum):
    TURNS = "turns"
    ALL = "all"
    NONE = "none"


def turn_markers(profile: Profile, vocabulary: Vocabulary) -> frozenset[str]:
    """A marker that the vocabulary lacks is text already, in a message and in the template alike."""
    ends = (marker.text for marker in profile.end_of_turn if marker.id in vocabulary.added)
    return frozenset([*profile.boundaries, *ends])


@dataclass(frozen=True, slots=True)
class Scope:
    anywhere: Spellings
    in_replies: Spellings
    of_turns: Spellings
    """These stay text even in a reply that the template takes apart at its special tokens."""

    @classmethod
    def of(cls, escape: Escape, markers: frozenset[str], vocabulary: Vocabulary) -> Self:
        """`markers` are those that open or close a turn."""
        of_turns = Spellings(() if escape is Escape.NONE else markers)
        if escape is not Escape.ALL:
            return cls(of_turns, of_turns, of_turns)
        hidden = markers.union(vocabulary.special.values())
        return cls(
            Spellings(hidden.union(filter(_is_control, vocabulary.added.values()))),
            Spellings(hidden),
            of_turns,
        )


def _is_control(added: str) -> bool:
    """Vocabularies also add plain words, and runs of white space."""
    word = added.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").strip()
    return bool(word) and not word.isalnum()
