"""Which control tokens stay text, under each value of `escape_control_tokens`.

    value    escaped in a request's text        except these, in the content of a reply
    turns    those that open or close a turn    no exception
    all      every control token                those that decoding shows, such as `</think>`,
                                                unless they open or close a turn
    none     nothing

The exception exists because a client sees such a visible token in a reply, and sends it back. The model wrote
it as a token, and templates search replies for it to take the reasoning out.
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
    """The control tokens that open or close a turn.

    A marker that the vocabulary lacks is left out. It is plain text whether a message or the template writes
    it, so escaping cannot tell the two apart.
    """
    ends = (marker.text for marker in profile.end_of_turn if marker.id in vocabulary.added)
    return frozenset([*profile.boundaries, *ends])


@dataclass(frozen=True, slots=True)
class EscapeScope:
    """The spellings to escape, by where they stand."""

    anywhere: Spellings
    """Escaped everywhere but in the content of a reply."""
    in_replies: Spellings
    """Escaped in the content of a reply."""
    of_turns: Spellings
    """Escaped in the content of a reply instead, if the template searches replies for special tokens."""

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
    """Whether an added token is a control token. Vocabularies also add plain words and white space."""
    word = added.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").strip()
    return bool(word) and not word.isalnum()
