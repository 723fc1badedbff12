"""Putting folders into a store that servers may be using.

A batch is first written on the condition that the store has none of it, which is the usual case. If that
fails, the store's copies are read, and the batch is written on the condition that they have not changed.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import CENSUS, EDITION, SHARED, Folder, Tally
from turnstile.cli.store.names import Names
from turnstile.cli.store.precedence import supersedes
from turnstile.sessions.stores import Change, Place
from turnstile.sessions.stores.base import SLACK

# A batch is one write, during which the store keeps servers' writes waiting.
_BATCH_FOLDERS = 200
_BATCH_BYTES = 2**20

_WITNESSES = {"conversation": ("head",), "response": ("response", "link", "gap")}
"""Values of which one changes whenever a server changes the folder."""

Outcome = Literal["added", "updated", "same", "different", "expired"]


@dataclass(frozen=True, slots=True)
class _Plan:
    outcome: Outcome
    change: Change | None = None
    expect: Mapping[Place, bytes | None] = field(default_factory=dict)


class Transfer:
    def __init__(self, store: Connection, *, replace: bool) -> None:
        self.tallies: dict[Outcome, Tally] = {}
        self._store = store
        self._replace = replace
        self._families = Names()
        self._batch: dict[str, Folder] = {}

    async def run(self, folders: AsyncIterator[Folder]) -> None:
        """If the folders break off, all that came before is stored."""
        size = 0
        try:
            async for folder in folders:
                self._batch[folder.name] = folder
                size += folder.size
                if len(self._batch) == _BATCH_FOLDERS or size >= _BATCH_BYTES:
                    await self._flush()
                    size = 0
        finally:
            await self._flush()
            await self._have_servers_read_afresh()

    async def _flush(self) -> None:
        batch, self._batch = self._batch, {}
        for folder in batch.values():
            if folder.kind == "family":
                self._families.add(folder.name)
        plans = [self._plan(folder, {}) for folder in batch.values()]
        while not await self._write(plans):
            plans = [
                self._plan(batch[name], present)
                async for name, present in self._store.read_folders(list(batch))
            ]
        for folder, plan in zip(batch.values(), plans, strict=True):
            self.tallies.setdefault(plan.outcome, Tally())[folder.group] += 1

    async def _write(self, plans: Sequence[_Plan]) -> bool:
        expect = {place: value for plan in plans for place, value in plan.expect.items()}
        return await self._store.write([plan.change for plan in plans if plan.change], expect)

    def _plan(self, folder: Folder, present: Mapping[str, bytes]) -> _Plan:
        if folder.ttl <= 0:
            return _Plan("expired")
        return self._merged(folder, present) if folder.kind in SHARED else self._whole(folder, present)

    def _whole(self, folder: Folder, present: Mapping[str, bytes]) -> _Plan:
        if present == folder.values:
            return _Plan("same", Change(folder.name, ttl=_ttl(folder)) if self._replace else None)
        if present and not (self._replace and supersedes(folder, present)):
            return _Plan("different")
        change = Change(folder.name, clear=True, put=folder.values, ttl=_ttl(folder))
        witnesses = _WITNESSES.get(folder.kind) or {*folder.values, *present}
        expect = {(folder.name, name): present.get(name) for name in witnesses}
        return _Plan("updated" if present else "added", change, expect)

    def _merged(self, folder: Folder, present: Mapping[str, bytes]) -> _Plan:
        put = {
            name: value
            for name, value in folder.values.items()
            if name not in present or (self._replace and present[name] != value)
        }
        expect = {(folder.name, name): present.get(name) for name in put}
        outcome: Outcome = "same" if not put else "updated" if present else "added"
        return _Plan(outcome, Change(folder.name, put=put, ttl=_ttl(folder)), expect)

    async def _have_servers_read_afresh(self) -> None:
        """This comes last, because a chain's responses may arrive long after its family."""
        for names in self._families.last_first(_BATCH_FOLDERS):
            await self._store.write([Change(name, remove=[EDITION]) for name in names])
        await self._store.write([Change(CENSUS, clear=True)])


def _ttl(folder: Folder) -> float:
    """What to ask for, given that a store adds its slack."""
    return folder.ttl / SLACK
