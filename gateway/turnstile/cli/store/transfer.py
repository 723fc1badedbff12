"""Adding folders to a store that servers may be using.

Nothing that the store has is replaced, so no turn is ever rolled back, and a transfer that broke off can be
run again. Each batch is one write, which expects what was read just before it.

A conversation that the store has is kept with its own responses. Those of another version would follow
turns that it lacks.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Literal
from uuid import uuid4

from turnstile.cli.store.connection import Connection
from turnstile.cli.store.folders import CENSUS, Folder, Tally
from turnstile.cli.store.names import Names
from turnstile.sessions.codec import decode
from turnstile.sessions.stores import Change
from turnstile.sessions.stores.base import SLACK

# While the store makes a write, it keeps the servers' writes waiting.
_BATCH_FOLDERS = 200
_BATCH_BYTES = 2**20

_SHARED = ("family", "listing", "sealing")
"""These hold values of several responses, conversations or stores, so they are merged."""

_WITNESSES = {"conversation": ("head",), "response": ("response", "gap"), "trajectory": ("head",)}
"""A few values that show whether such a folder is there, and whether it has changed."""

Outcome = Literal["added", "same", "different", "expired"]


async def transfer(folders: AsyncIterator[Folder], store: Connection) -> Mapping[Outcome, Tally]:
    tallies: dict[Outcome, Tally] = defaultdict(Tally)
    kept = await _conversations_in(store)
    async for batch in _batches(folders):
        for folder, outcome in zip(batch, await _add(batch, store, kept), strict=True):
            tallies[outcome][folder.group] += 1
    return tallies


async def _conversations_in(store: Connection) -> Names:
    ids = Names()
    async for page in store.scan("conversation:"):
        heads = await store.read([(name, "head") for name in page])
        ids.add(*(decode(values["head"])["id"] for values in heads.values()))
    return ids


async def _batches(folders: AsyncIterator[Folder]) -> AsyncIterator[list[Folder]]:
    batch, size = [], 0
    async for folder in folders:
        batch.append(folder)
        size += folder.size
        if len(batch) == _BATCH_FOLDERS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


async def _add(batch: Sequence[Folder], store: Connection, kept: Names) -> list[Outcome]:
    places = [(folder.name, name) for folder in batch for name in _witnesses(folder)]
    while True:
        present = await store.read(places)
        plans = [_plan(folder, present.get(folder.name, {}), kept) for folder in batch]
        changes = [change for _, change in plans if change]
        expect = {(folder, name): present.get(folder, {}).get(name) for folder, name in places}
        # The census may say that the store has no conversation of the first release.
        if await store.write([*changes, Change(CENSUS, clear=True)], expect):
            return [outcome for outcome, _ in plans]


def _witnesses(folder: Folder) -> Collection[str]:
    return _WITNESSES.get(folder.kind) or folder.values.keys()


def _plan(folder: Folder, present: Mapping[str, bytes], kept: Names) -> tuple[Outcome, Change | None]:
    """`present` is what the store has of the folder's witnesses."""
    if folder.ttl <= 0:
        return "expired", None
    if present and folder.kind not in _SHARED:
        is_same = all(present.get(name) == folder.values.get(name) for name in _witnesses(folder))
        return "same" if is_same else "different", None
    if folder.conversation and folder.conversation in kept:
        return "different", None
    missing = {name: value for name, value in folder.values.items() if name not in present}
    # A new edition makes servers read the family's chains afresh.
    edition = {"edition": uuid4().bytes} if folder.kind == "family" else {}
    change = Change(folder.name, put=missing | edition, ttl=folder.ttl / SLACK)  # The store adds its slack.
    return "added" if missing else "same", change
