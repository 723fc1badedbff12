"""The notes that a trajectory's requests see: those of its own turns, and no others."""

from collections.abc import Sequence

from turnstile.history.notes import Note
from turnstile.history.prompt import Base
from turnstile.sessions.trajectories.tree import Parent, Tree


class TreeNotes:
    """The notes of a tree's turns. Each is named `KEY/N`, where N is the number of its turn."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    async def find(self, keys: Sequence[str]) -> dict[str, Note]:
        return {f"{key}/{number}": note for key in keys for number, note in self._tree.notes.get(key, ())}

    async def ids(self, key: str) -> list[int]:
        return self._tree.ids(_number(key)).tolist()


def parent_of(base: Base) -> Parent:
    """The turn that a prompt was built on, if `TreeNotes` gave its notes."""
    return Parent(_number(base.name), base.tokens)


def _number(name: str) -> int:
    return int(name.rpartition("/")[2])
