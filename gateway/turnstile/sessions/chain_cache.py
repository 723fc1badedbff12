"""A process's cache of the entries of chains, so that each new turn has to read and append only its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from turnstile.sessions.cache import Cache
from turnstile.sessions.entries import Entry
from turnstile.sessions.families import Lineage, Member
from turnstile.sessions.stores import Store

_BATCH = 64
"""How many entries to read at once, so that other requests run in between."""
_BYTES_PER_TURN = 256
"""The memory that a cached turn takes in addition to its entry."""


@dataclass(frozen=True, slots=True)
class _CachedChain:
    """The entries and folders of one chain, which ends at the response with the version `last`."""

    epoch: object = None
    last: str = ""
    entries: Sequence[Entry] = ()
    folders: Sequence[str] = ()


@dataclass(slots=True)
class _Turns:
    """What a process has read of one family: each entry by its version, and the chain that was used last."""

    entries: dict[str, Entry] = field(default_factory=dict)
    chain: _CachedChain = _CachedChain()
    footprint: int = 0

    def add(self, version: str, entry: Entry) -> None:
        if self.entries.setdefault(version, entry) is entry:
            self.footprint += _BYTES_PER_TURN + entry.footprint


class ChainCache:
    def __init__(self, store: Store, cache: Cache) -> None:
        self._store = store
        self._cache = cache

    async def of(self, lineage: Lineage, last: str) -> tuple[Sequence[Entry], Sequence[str]]:
        """The chain's entries up to the version `last`, oldest first, and their folders, newest first."""
        known: _Turns = self._cache.get(("turns", lineage.family)) or _Turns()
        earlier, new = known.chain, list[Member]()
        is_current = earlier.epoch is lineage.epoch
        for folder, version in lineage.members:
            if is_current and version == earlier.last:
                break
            new.append((folder, version))
        else:
            earlier = _CachedChain()
            # Keep only this chain's entries. Those of the family's other branches may include a deleted turn,
            # or may take so much room that this chain no longer fits in the cache.
            if not is_current or known.footprint > self._cache.maxsize / 2:
                known = _only(new, known)
        await self._read([member for member in new if member[1] not in known.entries], known)
        added = (known.entries[version] for _, version in reversed(new) if version in known.entries)
        folders = [*(folder for folder, _ in new), *earlier.folders]
        known.chain = chain = _CachedChain(lineage.epoch, last, [*earlier.entries, *added], folders)
        self._cache["turns", lineage.family] = known
        return chain.entries, chain.folders

    def forget(self, family: str) -> None:
        self._cache.pop(("turns", family), None)

    async def _read(self, members: Sequence[Member], known: _Turns) -> None:
        for start in range(0, len(members), _BATCH):
            batch = members[start : start + _BATCH]
            stored = await self._store.read(
                [(folder, name) for folder, version in batch for name in ("turn", f"note:{version}")]
            )
            for (_, version), turn, note in zip(batch, stored[::2], stored[1::2], strict=True):
                if turn:
                    known.add(version, Entry.decode(turn, note))


def _only(members: Sequence[Member], known: _Turns) -> _Turns:
    kept = _Turns()
    for _, version in members:
        if entry := known.entries.get(version):
            kept.add(version, entry)
    return kept
