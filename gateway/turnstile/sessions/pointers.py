"""The folder that leads from a reply's key to its notes.

    reply:KEY    newest          the place of the newest note, which is all that the first release knows
                 sibling:NAME    for each note: its place, when it was written, and its likeness
                 only            the same as `newest` while there is no other note, to spare reading the rest
                 owner

Each writer adds a name of its own, so none overwrites another. Only the first, which writes `only`, has to be
sure that it is the first.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from turnstile.history.notes import Likeness
from turnstile.sessions.codec import decode, encode, folder_of
from turnstile.sessions.renewal import with_margin
from turnstile.sessions.stores import Change, Place, Store
from turnstile.sessions.writes import Write

MOST_SIBLINGS = 1024
"""Past this, the oldest go. It is as many as one request may ask for by default."""

_SIBLING = "sibling:"


@dataclass(frozen=True, slots=True)
class Pointer:
    place: Place
    written_at: float = 0
    likeness: Likeness | None = None

    def encode(self) -> bytes:
        return encode(self.place) + b"\n" + encode([self.written_at, self.likeness and asdict(self.likeness)])

    @classmethod
    def decode(cls, stored: bytes) -> "Pointer":
        place, _, rest = stored.partition(b"\n")
        (folder, name), (written_at, likeness) = decode(place), decode(rest) if rest else (0, None)
        return cls((folder, name), written_at, as_likeness(likeness))

    @property
    def name(self) -> str:
        """Notes that nothing tells apart share it, so a reply that is repeated takes no more room."""
        return _SIBLING + self.likeness.name if self.likeness else folder_of("sibling", *self.place)


def as_likeness(value: Mapping[str, Any] | None) -> Likeness | None:
    return Likeness(**{**value, "ids": tuple(value["ids"])}) if value else None


def folder_for(key: str) -> str:
    return f"reply:{key}"


async def read(store: Store, keys: Sequence[str]) -> dict[str, list[Pointer]]:
    """The pointers of each key that has any, oldest first."""
    values = await store.read([(folder_for(key), name) for key in keys for name in ("newest", "only")])
    return {
        key: [Pointer.decode(newest)] if newest == only else _all_in(await store.read_folder(folder_for(key)))
        for key, newest, only in zip(keys, values[::2], values[1::2], strict=True)
        if newest
    }


def replacing(key: str, note: Place, ttl: float) -> Change:
    """For a key under which only the newest note matters."""
    return Change(folder_for(key), put=dict.fromkeys(("newest", "only"), encode(note)), ttl=with_margin(ttl))


async def adding(
    store: Store, key: str, note: Place, likeness: Likeness | None, owner: str, ttl: float
) -> Write:
    """If what this expects does not hold, draw it up again."""
    folder, new, ttl = folder_for(key), Pointer(note, time.time(), likeness), with_margin(ttl)
    put = {"newest": encode(note), new.name: new.encode(), "owner": owner.encode()}
    held = await store.read_folder(folder)
    if "newest" not in held:
        return Write(
            [Change(folder, put={**put, "only": put["newest"]}, ttl=ttl)], {(folder, "newest"): None}
        )
    if unlisted := _unlisted(held):
        put[unlisted.name] = unlisted.encode()
    listed = _all_in({**held, **put}) if len(held) > MOST_SIBLINGS else []
    gone = [listed[at].name for at in surplus([pointer.likeness for pointer in listed])]
    return Write([Change(folder, remove=["only", *gone], put=put, ttl=ttl)])


def _all_in(folder: Mapping[str, bytes]) -> list[Pointer]:
    listed = [Pointer.decode(value) for name, value in folder.items() if name.startswith(_SIBLING)]
    listed.sort(key=lambda pointer: pointer.written_at)
    return [*listed, unlisted] if (unlisted := _unlisted(folder)) else listed


def _unlisted(folder: Mapping[str, bytes]) -> Pointer | None:
    """The newest note, if the first release wrote it."""
    newest = folder.get("newest")
    if newest is None or any(value.startswith(newest + b"\n") for value in folder.values()):
        return None
    return Pointer.decode(newest)


def surplus(likenesses: Sequence[Likeness | None]) -> list[int]:
    """Which siblings must go: the oldest. One that differs from the newest stays, lest the rest seem to agree."""
    tokens = [likeness and likeness.tokens for likeness in likenesses]
    spared = [at for at, its in enumerate(tokens) if its != tokens[-1]][-1:]
    return [at for at in range(len(tokens)) if at not in spared][: max(len(tokens) - MOST_SIBLINGS, 0)]
