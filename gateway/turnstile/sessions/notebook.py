"""Notes in the store.

A turn's ids are kept as a *segment*: a link to the segment that its prompt began with, how many of
those ids it used, and the ids that are new. So each turn writes only itself.
"""

import struct
from array import array
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import asdict, dataclass

from cachetools import LRUCache

from turnstile.history.notes import Note, Sample
from turnstile.sessions.codec import decode, encode, new_id
from turnstile.sessions.stores import Change, Place, Store
from turnstile.stops.reply import Prefix

_CACHED_IDS = 16_000_000


@dataclass(frozen=True, slots=True)
class StoredNote:
    key: str
    note: Note
    segment: Place | None = None

    def encode(self) -> bytes:
        return encode(asdict(self))

    @classmethod
    def decode(cls, stored: bytes) -> "StoredNote":
        value = decode(stored)
        if sample := value["note"]["sample"]:
            sample = Sample(**sample | {cut: Prefix(**sample[cut]) for cut in ("shown", "kept")})
        note = Note(value["note"]["stop_word"], sample, value["note"].get("spelled", False))
        return cls(value["key"], note, _place(value["segment"]))


@dataclass(frozen=True, slots=True)
class Segment:
    parent: Place | None
    inherited: int
    ids: Sequence[int]

    def encode(self) -> bytes:
        return encode([self.parent, self.inherited]) + b"\n" + struct.pack(f"<{len(self.ids)}I", *self.ids)

    @classmethod
    def decode(cls, stored: bytes) -> "Segment":
        header, _, ids = stored.partition(b"\n")
        parent, inherited = decode(header)
        return cls(_place(parent), inherited, array("I", struct.unpack(f"<{len(ids) // 4}I", ids)))


def segment_cache() -> MutableMapping[Place, Segment]:
    """A segment never changes, so a process has to follow each link through the store only once."""
    return LRUCache(_CACHED_IDS, getsizeof=lambda segment: len(segment.ids) + 100)


class Notebook:
    """The notes of one request's conversation.

    A stored conversation brings its notes along as `known`. For a resent transcript, a folder named
    by each reply's key points at its newest note, which is thus deleted with the response it is in.
    """

    def __init__(
        self,
        store: Store,
        segments: MutableMapping[Place, Segment],
        ttl: float,
        known: Mapping[str, StoredNote] | None = None,
    ) -> None:
        self._store = store
        self._segments = segments
        self._ttl = ttl
        self._resent = known is None
        self._found = dict(known or {})
        self._base: tuple[StoredNote, list[int]] | None = None
        self._in_use: set[str] = set()

    async def find(self, keys: Sequence[str]) -> dict[str, Note]:
        if self._resent:
            pointers = await self._store.read([(f"reply:{key}", "newest") for key in keys])
            places = [(folder, name) for folder, name in map(decode, filter(None, pointers))]
            stored = await self._store.read(places) if places else []
            self._found = {note.key: note for note in map(StoredNote.decode, filter(None, stored))}
            self._in_use.update([f"reply:{key}" for key in self._found], [folder for folder, _ in places])
        return {key: self._found[key].note for key in keys if key in self._found}

    async def ids(self, key: str) -> list[int] | None:
        chain, place = [], self._found[key].segment
        while place:
            if place not in self._segments:
                (stored,) = await self._store.read([place])
                if stored is None:
                    return None
                self._segments[place] = Segment.decode(stored)
            chain.append(self._segments[place])
            self._in_use.add(place[0])
            place = chain[-1].parent
        ids: list[int] = []
        for segment in reversed(chain):
            ids[segment.inherited :] = segment.ids
        self._base = self._found[key], ids
        return ids

    def entries(self, key: str, note: Note, ids: list[int], folder: str, suffix: str) -> dict[str, bytes]:
        """What to put in `folder` to keep a note. The `suffix` of the names is never used there again."""
        if note.sample is None:
            return {f"note{suffix}": StoredNote(key, note).encode()}
        return {
            f"note{suffix}": StoredNote(key, note, (folder, f"ids{suffix}")).encode(),
            f"ids{suffix}": self._segment(ids).encode(),
        }

    def pointing(self, key: str, note: Place) -> list[Change]:
        """The changes that let a resent transcript find this note, and renew those that it builds on."""
        pointer = Change(f"reply:{key}", put={"newest": encode(note)}, ttl=self._ttl)
        return [pointer, *(Change(folder, ttl=self._ttl) for folder in self._in_use)]

    async def write(self, key: str, note: Note, ids: list[int]) -> None:
        """Keep the note of a turn that is not stored itself."""
        folder = new_id("note:turn")
        change = Change(folder, put=self.entries(key, note, ids, folder, ""), ttl=self._ttl)
        await self._store.write([change, *self.pointing(key, (folder, "note"))])

    def _segment(self, ids: list[int]) -> Segment:
        if self._base and (sample := self._base[0].note.sample):
            for count in (sample.kept.tokens, sample.shown.tokens):
                if ids[:count] == self._base[1][:count]:
                    return Segment(self._base[0].segment, count, ids[count:])
        return Segment(None, 0, ids)


def _place(value: list[str] | None) -> Place | None:
    return (value[0], value[1]) if value else None
