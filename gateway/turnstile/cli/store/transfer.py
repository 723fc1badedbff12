"""Adding folders to a store that servers may be using.

Nothing that the store has is replaced, so no turn is ever rolled back, and a transfer that broke off can be
run again. Each batch is one conditional write, which is tried again if a server has changed what we read.

If the store already has a conversation, no responses are added to it. They come from another version of the
conversation, and might follow turns that the store's version lacks.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Literal
from uuid import uuid4

from turnstile.cli.store.connection import StoreConnection
from turnstile.cli.store.folders import CENSUS, Folder, Tally
from turnstile.cli.store.names import Names
from turnstile.sessions.codec import decode
from turnstile.sessions.stores import Change
from turnstile.sessions.stores.base import SLACK

# Batches are small, because the servers' writes have to wait while the store makes ours.
_BATCH_FOLDERS = 200
_BATCH_BYTES = 2**20

_SHARED = ("family", "listing", "sealing")
"""These kinds of folder hold values of several responses, conversations or stores, so they are merged."""

_KEY_VALUES = {"conversation": ("head",), "response": ("response", "gap"), "trajectory": ("head",)}
"""By kind of folder, a few values that are enough to tell whether it exists and whether it has changed."""

TransferOutcome = Literal["added", "same", "different", "expired"]


async def transfer(folders: AsyncIterator[Folder], store: StoreConnection) -> Mapping[TransferOutcome, Tally]:
    tallies: dict[TransferOutcome, Tally] = defaultdict(Tally)
    kept = await _conversations_in(store)
    async for batch in _batches(folders):
        for folder, outcome in zip(batch, await _add(batch, store, kept), strict=True):
            tallies[outcome][folder.group] += 1
    return tallies


async def _conversations_in(store: StoreConnection) -> Names:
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


async def _add(batch: Sequence[Folder], store: StoreConnection, kept: Names) -> list[TransferOutcome]:
    places = [(folder.name, name) for folder in batch for name in _key_values(folder)]
    while True:
        present = await store.read(places)
        plans = [_plan(folder, present.get(folder.name, {}), kept) for folder in batch]
        changes = [change for _, change in plans if change]
        expect = {(folder, name): present.get(folder, {}).get(name) for folder, name in places}
        # The census may say that the store has no conversation of the first release. We may be adding one,
        # so clear it.
        if await store.write([*changes, Change(CENSUS, clear=True)], expect):
            return [outcome for outcome, _ in plans]


def _key_values(folder: Folder) -> Collection[str]:
    return _KEY_VALUES.get(folder.kind) or folder.values.keys()


def _plan(folder: Folder, present: Mapping[str, bytes], kept: Names) -> tuple[TransferOutcome, Change | None]:
    """`present` is what the store has of the folder's `_key_values`."""
    if folder.ttl <= 0:
        return "expired", None
    if present and folder.kind not in _SHARED:
        is_same = all(present.get(name) == folder.values.get(name) for name in _key_values(folder))
        return "same" if is_same else "different", None
    if folder.conversation and folder.conversation in kept:
        return "different", None
    missing = {name: value for name, value in folder.values.items() if name not in present}
    # A new edition makes servers read the family's chains afresh.
    edition = {"edition": uuid4().bytes} if folder.kind == "family" else {}
    change = Change(folder.name, put=missing | edition, ttl=folder.ttl / SLACK)  # The store adds its slack.
    return "added" if missing else "same", change
