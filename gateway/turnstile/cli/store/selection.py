"""Which folders are an owner's.

Most have an `owner` value. A conversation does not, nor does a response of the first release, but the
name of each is a hash of its owner and its id, so a given owner can be tested. A pointer belongs to
whoever owns the folder that it points at.
"""

from collections.abc import Collection, Mapping, Sequence

from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import kind_of
from turnstile.cli.store.names import Names
from turnstile.sessions.codec import decode, folder_of

_CLUES = {"conversation": "head", "response": "response", "reply": "newest"}
"""The value that tells whose a folder is, if it has no `owner`."""


class Selection:
    """Serves one pass over a store or a file, in which the pointers have to come last."""

    def __init__(self, owners: Collection[str] | None, *, with_ownerless_notes: bool = False) -> None:
        """With None for `owners`, it takes everything."""
        self.ownerless_notes = 0
        """How many of them it has taken."""
        self._owners = owners
        self._with_ownerless_notes = with_ownerless_notes
        self._taken = Names()

    def takes(self, name: str, values: Mapping[str, bytes]) -> bool:
        if self._owners is None:
            return True
        kind = kind_of(name)
        if "owner" in values:
            taken = values["owner"].decode() in self._owners
        elif kind == "note":
            taken = self._with_ownerless_notes
            self.ownerless_notes += taken
        elif kind not in _CLUES or _CLUES[kind] not in values:
            taken = False
        elif kind == "reply":
            taken = decode(values["newest"])[0] in self._taken
        else:
            its_id = decode(values[_CLUES[kind]])["id"]
            taken = any(folder_of(kind, owner, its_id) == name for owner in self._owners)
        if taken:
            self._taken.add(name)
        return taken

    async def among(self, store: Connection, names: Sequence[str]) -> Sequence[str]:
        """Those that it takes, reading no more of each than it needs."""
        if self._owners is None:
            return names
        found = await store.read([(name, "owner") for name in names])
        unmarked = [name for name in names if (name, "owner") not in found and kind_of(name) in _CLUES]
        found |= await store.read([(name, _CLUES[kind_of(name)]) for name in unmarked])
        clues = {name: {clue: value} for (name, clue), value in found.items()}
        return [name for name in names if self.takes(name, clues.get(name, {}))]
