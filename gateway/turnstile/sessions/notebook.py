"""Finding and keeping notes: what the server remembers of a reply for the next prompt.

A note is a `StoredNote` in JSON. If it has token ids, those are a separate value (see `segments`). Where a
note is kept depends on its turn:

- A turn that is stored has its note in the folder of its conversation or response.
- A request that said `store: false` has its note in this process's memory only. Only another such request can
  find it, because its ids may contain reasoning that the client never sends again.
- Any other turn gets a folder just for its note:

    note:turn_ID    note
                    ids
                    owner

A client that resends its transcript names no folder. Its notes are found by each reply's key, a hash of the
transcript up to that reply, through the folders that `pointers` describes.
"""

import sys
import time
from array import array
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from turnstile.errors import Unavailable
from turnstile.history.notes import Note, Sample
from turnstile.sessions import pointers
from turnstile.sessions.cache import Cache, footprint
from turnstile.sessions.codec import decode, encode, new_id
from turnstile.sessions.renewal import is_fresh, renew
from turnstile.sessions.segments import Segment, as_place
from turnstile.sessions.stores import Change, Place, Store
from turnstile.sessions.writes import Write
from turnstile.stops.reply import Prefix

_UNSTORED = "unstored"
"""Stands for the folder in the `Place` of a segment that is only in memory."""
_RECENT = 32
"""For this many of a transcript's last replies, notes are read again even if cached: they may have changed.
"""
_LARGEST_BATCH = 64
_REMEMBERED = 2
"""A note that is gone still counts as a sibling until this many times `store_ttl` after it was written."""


@dataclass(frozen=True, slots=True)
class StoredNote:
    """A note with its reply's key, and the place of the segment that holds its ids."""

    key: str
    note: Note
    segment: Place | None = None
    size: int = 0
    """The size of the segment, in bytes."""

    def encode(self) -> bytes:
        return encode(asdict(self))

    @classmethod
    def decode(cls, stored: bytes) -> "StoredNote":
        value = decode(stored)
        if sample := value["note"]["sample"]:
            sample = Sample(**sample | {name: Prefix(**sample[name]) for name in ("shown", "kept")})
        note = Note(
            value["note"]["stop_word"],
            sample,
            value["note"].get("spelled", False),
            pointers.as_likeness(value["note"].get("likeness")),
            dropped_steps=value["note"].get("dropped_steps", 0),
        )
        return cls(value["key"], note, as_place(value["segment"]), value.get("size", 0))


class _Siblings(dict[Place, StoredNote]):
    """The notes under one key, oldest first."""

    @property
    def footprint(self) -> int:
        """Siblings are about the same size, so this measures only one."""
        living = next(((place, each) for place, each in self.items() if not each.note.lost), None)
        return sys.getsizeof(self) + len(self) * footprint(living)

    @property
    def to_renew(self) -> list[str]:
        """The folders to renew when these notes are looked up.

        If there are several siblings, one that has ids is renewed only when its ids are read. That lets the
        siblings which no client continues expire.
        """
        living = [(folder, each) for (folder, _), each in self.items() if not each.note.lost]
        return [folder for folder, each in living if len(self) == 1 or not each.segment]


class _Cached(NamedTuple):
    """A cached value, and when it was read from the store."""

    value: Any
    read_at: float

    @property
    def footprint(self) -> int:
        return getattr(self.value, "footprint", 0)


def segment_cache() -> MutableMapping[Any, Any]:
    """A cache to pass to `Notebook`. Turnstile no longer calls this. It stays because it was released."""
    return Cache(64 * 2**20)


class Notebook:
    """One request's access to notes: it finds those of earlier replies, and encodes or writes the new one.

    For a stored history, the caller passes the notes as `known`. Otherwise they are looked up by key.
    """

    def __init__(
        self,
        store: Store,
        segments: MutableMapping[Any, Any],
        ttl: float,
        known: Mapping[str, StoredNote] | None = None,
        *,
        epoch: Hashable = None,
        owner: str = "",
        unstored: Cache | None = None,
        private: bool = False,
    ) -> None:
        """`segments` caches what is read from the store. `unstored` holds the notes of `private` requests.

        `epoch` is part of every cache key. It changes when a turn is deleted from a stored history, so that
        ids which were cached before the deletion are not used.
        """
        self._store = store
        self._cache = segments
        self._ttl = ttl
        self._resent = known is None
        self._found = dict(known or {})
        self._epoch = epoch
        self._owner = owner
        self._unstored = Cache(0) if unstored is None else unstored
        self._private = private
        self._base: tuple[StoredNote, array[int]] | None = None
        """The note whose ids the next segment may build on."""

    # Finding

    async def find(self, keys: Sequence[str]) -> dict[str, Note]:
        if not self._resent:
            # In a stored history a reply has at most one note, so no likeness is needed to choose it.
            return {key: replace(self._found[key].note, likeness=None) for key in keys if key in self._found}
        unstored = {key: self._unstored[key] for key in keys if self._private and key in self._unstored}
        try:
            stored = await self._look_up(keys)
        except Unavailable:
            if len(unstored) < len(keys):
                raise
            stored = {}  # Every key has a note in memory, so the request can do without the store.
        self._found = {}
        for key in keys:
            siblings = [note for kept in (stored, unstored) if key in kept for note in kept[key].values()]
            self._found |= {f"{key}/{at}" if at else key: note for at, note in enumerate(siblings)}
        return {name: found.note for name, found in self._found.items()}

    async def _look_up(self, keys: Sequence[str]) -> dict[str, _Siblings]:
        cached: dict[str, _Siblings] = {key: notes for key in keys if (notes := self._cached(key))}
        wanted = [key for key in keys[:-_RECENT] if key not in cached] + list(keys[-_RECENT:])
        found = await self._read(wanted, cached) if wanted else {}
        for key in cached.keys() & wanted:
            now = found.get(key, _Siblings())
            for place, note in cached[key].items():
                if now.get(place) != note:  # The note has been deleted since it was cached.
                    self._cache.pop((self._epoch, key), None)
                    self._cache.pop((self._epoch, note.segment), None)
        new = {key: siblings for key, siblings in found.items() if siblings != cached.get(key)}
        await self._keep(
            new, [each for key in new for each in (pointers.folder_for(key), *new[key].to_renew)]
        )
        return {key: cached[key] for key in cached.keys() - wanted} | found

    async def _read(self, keys: Sequence[str], cached: Mapping[str, _Siblings]) -> dict[str, _Siblings]:
        """Read the notes of each key that still has any. Notes never change, so `cached` ones are reused."""
        listed = {
            key: {pointer.place: pointer for pointer in siblings}
            for key, siblings in (await pointers.read(self._store, keys)).items()
        }
        places = [place for siblings in listed.values() for place in siblings]
        values = dict(zip(places, await self._store.read(places) if places else (), strict=True))
        found = {key: _Siblings() for key, siblings in listed.items() if any(map(values.get, siblings))}
        for key, siblings in found.items():
            parsed = cached.get(key, _Siblings())
            for place, pointer in listed[key].items():
                if value := values[place]:
                    siblings[place] = parsed.get(place) or StoredNote.decode(value)
                elif time.time() - pointer.written_at < self._ttl * _REMEMBERED:
                    siblings[place] = StoredNote(key, Note(likeness=pointer.likeness, lost=True))
        return found

    async def ids(self, key: str) -> list[int] | None:
        ids = await self._build_on(self._found[key])
        return None if ids is None else ids.tolist()

    async def _build_on(self, note: StoredNote) -> "array[int] | None":
        """Assemble a note's ids from its segments, and make the note the base of the next segment."""
        chain = await self._segments(note.segment)
        if chain is None:
            return None
        ids = array("I")
        for segment in reversed(chain.values()):
            ids = segment.after(ids)
        if not self._is_unstored(note) and any(segment.runs for segment in chain.values()):
            # Applying a patch copies all the ids, so cache the result in place of the segments.
            copies = [self._cache.pop((self._epoch, place), (0, 0)) for place in chain]
            self._cache[self._epoch, note.segment] = Segment(None, 0, ids), min(at for _, at in copies)
        self._base = note, ids
        return ids

    async def _segments(self, place: Place | None) -> dict[Place, Segment] | None:
        """The segment at this place, and those that it builds on. None if any of them is gone."""
        chain: dict[Place, Segment] = {}
        read: dict[Place, Segment] = {}
        while place:
            if place[0] == _UNSTORED:
                segment = self._unstored.get(place)
            elif not (segment := read.get(place) or self._cached(place)):
                read |= await self._read_back_from(place, min(len(read) + 1, _LARGEST_BATCH))
                segment = read.get(place)
            if segment is None:
                return None
            chain[place], place = segment, segment.parent
        used = {place: segment for place, segment in read.items() if place in chain}
        await self._keep(used, [folder for folder, _ in used] if self._resent else ())
        return chain

    async def _read_back_from(self, place: Place, count: int) -> dict[Place, Segment]:
        """Read the segment at `place`, with those of up to `count - 1` notes before it.

        A segment's parent is most often the previous note's segment, so this saves round trips.
        """
        known = [
            note.segment for note in self._found.values() if note.segment and not self._is_unstored(note)
        ]
        places = known[: known.index(place) + 1][-count:] if count > 1 and place in known else [place]
        values = await self._store.read(places)
        return {at: Segment.decode(value) for at, value in zip(places, values, strict=True) if value}

    def _cached(self, name: str | Place) -> Any:
        value, read_at = self._cache.get((self._epoch, name), (None, 0))
        return value if is_fresh(read_at, self._ttl) else None

    async def _keep(self, read: Mapping[Any, object], folders: Sequence[str]) -> None:
        """Cache what has been read, once the `folders` that hold it have been renewed."""
        with suppress(Unavailable):
            await renew(self._store, folders, self._ttl)
            self._cache.update(
                {(self._epoch, name): _Cached(value, time.monotonic()) for name, value in read.items()}
            )

    @staticmethod
    def _is_unstored(note: StoredNote) -> bool:
        return note.segment is not None and note.segment[0] == _UNSTORED

    # Keeping

    async def prepare(self, note: Note) -> None:
        """Call this before `entries`, so that the new ids can be stored as a difference from earlier ones.

        If the prompt was tokenized afresh, no earlier ids have been read yet, so this reads the latest.
        """
        earlier = [found for found in self._found.values() if found.segment]
        # Use only the note that this turn follows. If it built on a sibling of that note, its ids would be
        # lost when the sibling expires or is deleted.
        if self._resent and note.likeness:
            parent = note.likeness.parent
            earlier = [found for found in earlier if not (its := found.note.likeness) or its.name == parent]
        if note.sample and earlier and not self._base:
            with suppress(Unavailable):
                await self._build_on(earlier[-1])

    def extends(self, note: StoredNote | None, ids: list[int]) -> bool:
        """Whether `ids` begin with the ids of `note`. If so, their segment contains no earlier turn."""
        return self._base is not None and self._base[0] is note and self._inherited(array("I", ids)) > 0

    def entries(self, key: str, note: Note, ids: list[int], folder: str, suffix: str) -> dict[str, bytes]:
        """The values to put in `folder` to keep a note and its ids.

        Their names end in `suffix`. Segments are cached by place, so a suffix must not be used twice in a
        folder.
        """
        if note.sample is None:
            return {f"note{suffix}": StoredNote(key, note).encode()}
        segment = self._segment(ids).encode()
        stored = StoredNote(key, note, (folder, f"ids{suffix}"), len(segment))
        return {f"note{suffix}": stored.encode(), f"ids{suffix}": segment}

    def pointing(self, key: str, note: Place) -> list[Change]:
        """The changes that make the note at this place the only one under `key`."""
        return [pointers.replacing(key, note, self._ttl)]

    async def adding_pointer(self, key: str, note: Note, place: Place) -> Write:
        """The write that lets a resent transcript find this note, beside its siblings."""
        return await pointers.adding(self._store, key, place, note.likeness, self._owner, self._ttl)

    async def write(
        self, key: str, note: Note, ids: list[int], loose_keys: Callable[[], Sequence[str]] = tuple
    ) -> None:
        """Keep the note of a turn that is not stored itself.

        If the prompt was tokenized afresh, say because its instructions hold a clock, the usual keys found no
        earlier ids. `loose_keys` then gives a key for each reply that depends on the replies alone. The
        second-last of those keys finds the previous turn's ids, so the new ids can be stored as a patch.
        """
        if self._private:
            self._remember(key, note, ids)
            return
        loose = loose_keys() if note.sample and not self._base else ()
        for siblings in (await self._look_up(loose[-2:-1])).values():
            await self._build_on(next(reversed(siblings.values())))
        folder = new_id("note:turn")
        put = {**self.entries(key, note, ids, folder, ""), "owner": self._owner.encode()}
        own = [Change(folder, put=put, ttl=self._ttl)]
        own += self.pointing(loose[-1], (folder, "note")) if loose else []
        while True:
            write = Write(own) + await self.adding_pointer(key, note, (folder, "note"))
            if await self._store.write(write.changes, write.expect):
                return

    def _remember(self, key: str, note: Note, ids: list[int]) -> None:
        """Keep a note in this process's memory only."""
        place = _UNSTORED, note.likeness.name if note.likeness else new_id("ids")
        segment = (_UNSTORED, new_id("ids")) if note.sample else None
        if segment:
            self._unstored[segment] = self._segment(ids)
        siblings = self._unstored.get(key) or _Siblings()
        siblings.pop(place, None)
        siblings[place] = StoredNote(key, note, segment)
        for gone in pointers.surplus(list(siblings), lambda place: siblings[place].note.likeness):
            del siblings[gone]
        self._unstored[key] = siblings

    def _segment(self, ids: list[int]) -> Segment:
        new = array("I", ids)
        if self._base is None:
            return Segment(None, 0, new)
        base, old = self._base
        if base.segment is None:
            return Segment(None, 0, new)
        if count := self._inherited(new):
            return Segment(base.segment, count, new[count:])
        return Segment.patch(base.segment, old, new)

    def _inherited(self, new: "array[int]") -> int:
        """How many ids `new` shares with the base note, if it has that note's whole reply. Otherwise 0."""
        if self._base and (sample := self._base[0].note.sample):
            for count in (sample.kept.tokens, sample.shown.tokens):
                if new[:count] == self._base[1][:count]:
                    return count
        return 0
