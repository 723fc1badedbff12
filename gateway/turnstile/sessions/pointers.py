"""The folder that leads from a reply's key to its notes. Several notes under one key are *siblings*.

    reply:KEY    newest          the place of the newest note; the first release reads and writes only this
                 sibling:NAME    for each note, a pointer: its place, when it was written, and its likeness
                 only            a copy of `newest`, for as long as there is just one note
                 owner

If `only` equals `newest`, a reader knows that there are no siblings, and need not read the whole folder.

Each writer adds a `sibling:NAME` of its own, so concurrent writers do not overwrite each other. Only the
first writer needs a conditional write, because it also sets `only`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from turnstile.history.notes import Likeness
from turnstile.sessions.codec import decode, encode, folder_of
from turnstile.sessions.renewal import with_margin
from turnstile.sessions.stores import Change, Place, Store
from turnstile.sessions.writes import Write

MOST_SIBLINGS = 1024
"""The most notes under one key; beyond that, the oldest go."""

_SIBLING = "sibling:"
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class _Pointer:
    """Three lines of JSON: a note's place, the time of its writing, and its likeness.

    The first release wrote only the place. A key can have many pointers, so a line is parsed only on demand.
    """

    stored: bytes

    @classmethod
    def to(cls, note: Place, likeness: Likeness | None) -> "_Pointer":
        return cls(b"\n".join(map(encode, (note, time.time(), likeness and asdict(likeness)))))

    @property
    def place(self) -> Place:
        folder, name = decode(self._line(0))
        return folder, name

    @property
    def written_at(self) -> float:
        return float(self._line(1) or 0)

    @property
    def likeness(self) -> Likeness | None:
        return as_likeness(decode(self._line(2) or b"null"))

    @property
    def name(self) -> str:
        """Its name in the folder. Identical notes share a name, so a repeated reply takes no more room."""
        return _SIBLING + likeness.name if (likeness := self.likeness) else folder_of("sibling", *self.place)

    def _line(self, number: int) -> bytes:
        return b"".join(self.stored.split(b"\n")[number : number + 1])


def as_likeness(value: Mapping[str, Any] | None) -> Likeness | None:
    return Likeness(**{**value, "ids": tuple(value["ids"])}) if value else None


def folder_for(key: str) -> str:
    return f"reply:{key}"


async def read(store: Store, keys: Sequence[str]) -> dict[str, list[_Pointer]]:
    """The pointers of each key that has any, oldest first."""
    values = await store.read([(folder_for(key), name) for key in keys for name in ("newest", "only")])
    return {
        key: [_Pointer(newest)] if newest == only else _all_in(await store.read_folder(folder_for(key)))
        for key, newest, only in zip(keys, values[::2], values[1::2], strict=True)
        if newest
    }


def replacing(key: str, note: Place, ttl: float) -> Change:
    """The change that points `key` at this note alone, for a key whose older notes do not matter."""
    return Change(folder_for(key), put=dict.fromkeys(("newest", "only"), encode(note)), ttl=with_margin(ttl))


async def adding(
    store: Store, key: str, note: Place, likeness: Likeness | None, owner: str, ttl: float
) -> Write:
    """The write that adds a note beside its siblings. If its expectation fails, call this again."""
    folder, new, ttl = folder_for(key), _Pointer.to(note, likeness), with_margin(ttl)
    put = {"newest": encode(note), new.name: new.stored, "owner": owner.encode()}
    held = await store.read_folder(folder)
    if "newest" not in held:
        return Write(
            [Change(folder, put={**put, "only": put["newest"]}, ttl=ttl)], {(folder, "newest"): None}
        )
    if unlisted := _unlisted(held):
        put[unlisted.name] = unlisted.stored
    listed = _all_in({**held, **put}) if len(held) > MOST_SIBLINGS else []
    gone = [pointer.name for pointer in surplus(listed, lambda pointer: pointer.likeness)]
    return Write([Change(folder, remove=["only", *gone], put=put, ttl=ttl)])


def _all_in(folder: Mapping[str, bytes]) -> list[_Pointer]:
    listed = [_Pointer(value) for name, value in folder.items() if name.startswith(_SIBLING)]
    listed.sort(key=lambda pointer: pointer.written_at)
    return [*listed, unlisted] if (unlisted := _unlisted(folder)) else listed


def _unlisted(folder: Mapping[str, bytes]) -> _Pointer | None:
    """A pointer to the newest note if that has no `sibling:NAME`, because the first release wrote it."""
    newest = folder.get("newest")
    if newest is None:
        return None
    line = newest + b"\n"
    return None if any(value.startswith(line) for value in folder.values()) else _Pointer(newest)


def surplus(siblings: Sequence[_T], likeness: Callable[[_T], Likeness | None]) -> list[_T]:
    """The siblings to remove so that `MOST_SIBLINGS` are left: the oldest.

    One whose tokens differ from the newest's is always kept. Otherwise the rest could all seem to agree, and
    a resent reply would be given their tokens although it had other ones.
    """
    if (count := len(siblings) - MOST_SIBLINGS) <= 0:
        return []

    def tokens(sibling: _T) -> str | None:
        return its.tokens if (its := likeness(sibling)) else None

    newest = tokens(siblings[-1])
    spared = next((sibling for sibling in reversed(siblings) if tokens(sibling) != newest), None)
    return [sibling for sibling in siblings if sibling is not spared][:count]
