"""All that these commands know of the layout that `turnstile.sessions` writes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from turnstile.cli.store.names import Names
from turnstile.sessions.codec import decode, folder_of
from turnstile.sessions.families import Link

CENSUS = "census"
"""The folder that caches a scan of the whole store (see `sessions.listing`). Servers can rebuild it."""

CLUES = {"conversation": "head", "response": "response", "reply": "newest"}
"""For each kind of folder that may have no `owner`, the value that tells whose it is."""

_TRANSIENT = re.compile(f"lease:.*|fence_.*|cancels|cancel_.*|probe|room|{CENSUS}")

_NO_LINK = Link()

_Group = Literal["conversations", "responses", "trajectories", "other"]
Tally = Counter[_Group]

GROUPS: tuple[_Group, ...] = ("conversations", "responses", "trajectories", "other")


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def is_data(name: str) -> bool:
    """False for a folder, such as a lease, that matters only to the servers now running on this store."""
    return not _TRANSIENT.fullmatch(name)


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
    def group(self) -> _Group:
        if self.kind == "conversation":
            return "conversations"
        if self.kind == "trajectory":
            return "trajectories"
        return "responses" if self.kind == "response" and "gap" not in self.values else "other"

    @property
    def ancestors(self) -> list[str]:
        """The folders of the nearest responses that this one follows."""
        return [folder for folder, _ in self._link.ancestors]

    @property
    def conversation(self) -> str | None:
        """The id of the conversation that this response belongs to, or that its chain began in."""
        began_in = self._link.conversation
        return began_in[0] if began_in else None

    @property
    def _link(self) -> Link:
        link = self.kind == "response" and (self.values.get("link") or self.values.get("gap"))
        return Link(**decode(link)) if link else _NO_LINK


class Selection:
    """The folders of some owners, in one pass over a store or a file.

    Most folders have an `owner` value. A conversation does not, nor does a response of the first release.
    But their names are hashes of the owner and the id, so we can test whether one belongs to a given owner.
    A `reply` pointer belongs to the owner of the folder that it points at, so the pass has to reach that
    folder first.
    """

    def __init__(self, owners: Collection[str], *, with_ownerless_notes: bool = False) -> None:
        self.ownerless_notes = 0
        """How many notes without an owner were selected. The first release wrote those for unstored turns."""
        self._owners = owners
        self._with_ownerless_notes = with_ownerless_notes
        self._taken = Names()

    def takes(self, name: str, values: Mapping[str, bytes]) -> bool:
        """Whether the folder is selected. `values` need only hold `owner`, or else the value in `CLUES`."""
        kind = kind_of(name)
        if "owner" in values:
            taken = values["owner"].decode() in self._owners
        elif kind == "note":
            taken = self._with_ownerless_notes
            self.ownerless_notes += taken
        elif kind not in CLUES or CLUES[kind] not in values:
            taken = False
        elif kind == "reply":
            taken = decode(values[CLUES[kind]])[0] in self._taken
        else:
            its_id = decode(values[CLUES[kind]])["id"]
            taken = any(folder_of(kind, owner, its_id) == name for owner in self._owners)
        if taken:
            self._taken.add(name)
        return taken
