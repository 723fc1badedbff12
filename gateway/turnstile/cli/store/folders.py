"""What these commands know of the layout that `turnstile.sessions` writes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

POINTERS = "reply:"
"""How the folders begin that only point at a note in another folder."""

SHARED = ("family", "listing")
"""The kinds of folder that hold values of several responses or conversations."""

CENSUS = "census"
"""What servers have worked out about the store as a whole. They work it out again if it is gone."""

EDITION = "edition"
"""The value in a family by which a server knows that its cached copy of a chain is current."""

_TRANSIENT = re.compile(f"lease:.*|cancels|cancel_.*|probe|{CENSUS}")

Group = Literal["conversations", "responses", "other"]
Tally = Counter[Group]

GROUPS: tuple[Group, ...] = ("conversations", "responses", "other")


@dataclass(frozen=True, slots=True)
class Folder:
    name: str
    ttl: float
    """The seconds that it had left when it was read."""
    values: Mapping[str, bytes]

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def size(self) -> int:
        return sum(map(len, self.values.values()))

    @property
    def is_gap(self) -> bool:
        """Whether it is what a deleted response leaves, to keep its chain together."""
        return self.kind == "response" and "gap" in self.values

    @property
    def group(self) -> Group:
        if self.kind == "conversation":
            return "conversations"
        return "responses" if self.kind == "response" and not self.is_gap else "other"


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def is_data(name: str) -> bool:
    """The other folders mean something only to the servers that are running on this store."""
    return not _TRANSIENT.fullmatch(name)


def in_words(tally: Tally) -> str:
    conversations, responses, other = (tally[group] for group in GROUPS)
    return (
        f"{counted(conversations, 'conversation')}, {counted(responses, 'response')} "
        f"and {counted(other, 'other record')}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
