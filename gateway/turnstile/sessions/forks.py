"""Copying the start of a conversation into a new one, with its notes, so that it gives the same prompts."""

from collections.abc import Sequence
from dataclasses import replace

from turnstile.errors import NotFound
from turnstile.sessions.entries import Entry, items_of
from turnstile.sessions.items import thoughts_for
from turnstile.sessions.segments import Segment
from turnstile.sessions.stores import Place, Store

_BATCH = 64
"""How many entries to copy at once, so that other requests run in between."""


def entries_before(entries: Sequence[Entry], item_id: str | None) -> Sequence[Entry]:
    """The entries up to an item, without the item itself. If `item_id` is None, all the entries.

    The reasoning that led to the item is left out too, because by itself it would be an empty turn.
    """
    if item_id is None:
        return entries
    items = items_of(entries)
    index = next((index for index, item in enumerate(items) if item["id"] == item_id), None)
    if index is None:
        raise NotFound("item", "before")
    first = items[index - len(thoughts_for(items, index))]["id"]
    positions = (
        (n, at)
        for n, entry in enumerate(entries)
        for at, item in enumerate(entry.items)
        if item["id"] == first
    )
    number, count = next(positions)
    last = entries[number]
    if number and not (count or last.replaces):
        return entries[:number]
    return [*entries[:number], Entry(last.items[:count], None, None, 0, replaces=last.replaces)]


async def copied(
    store: Store, entries: Sequence[Entry], source: str, folder: str, repeat: str | None
) -> dict[str, bytes]:
    """The values to put in the fork's `folder`: the entries, with their notes and ids from `source`.

    Stored responses continue to belong to the original conversation, so the copies do not refer to them.
    """

    def moved(place: Place | None) -> Place | None:
        return (folder, place[1]) if place and place[0] == source else place

    values = {}
    for start in range(0, len(entries), _BATCH):
        batch = entries[start : start + _BATCH]
        segments = await store.read([(source, f"ids:{start + n}") for n in range(len(batch))])
        for n, (entry, stored) in enumerate(zip(batch, segments, strict=True), start):
            values[f"turn:{n}"] = Entry.encode(
                entry.items, cut=entry.cut, replaces=entry.replaces, repeat=None if n else repeat
            )
            if entry.note:
                values[f"note:{n}"] = replace(entry.note, segment=moved(entry.note.segment)).encode()
            if entry.note and stored:
                segment = Segment.decode(stored)
                values[f"ids:{n}"] = replace(segment, parent=moved(segment.parent)).encode()
    return values
