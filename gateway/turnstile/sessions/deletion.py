"""What must go with a deleted item: its copies, and the notes from there on, whose ids spell it out."""

from collections.abc import Sequence
from dataclasses import dataclass

from turnstile.errors import NotFound
from turnstile.sessions.codec import decode
from turnstile.sessions.entries import Entry
from turnstile.sessions.repeats import without_result
from turnstile.sessions.stores import Change, Store
from turnstile.sessions.writes import Write


@dataclass(frozen=True, slots=True)
class Deletion:
    change: Change
    """To the conversation's own folder."""
    derived: Write
    """To the others, with a witness for all."""
    size: int
    """Of the conversation afterwards."""


async def deletion_of(item_id: str, folder: str, entries: Sequence[Entry], store: Store) -> Deletion:
    rewritten = _without_item(entries, item_id)
    first = min(rewritten)
    later = [entry for n, entry in enumerate(entries) if n > first and n not in rewritten]
    change = Change(
        folder,
        remove=[f"{kind}:{n}" for n in range(first, len(entries)) for kind in ("note", "ids")],
        put={f"turn:{n}": entry for n, entry in rewritten.items()},
        essential=True,
    )
    derived = [
        *without_copies([entries[n] for n in rewritten]),
        *await _without_notes([entry.response for entry in later if entry.response and entry.note], store),
    ]
    size = sum(entry.total for entry in entries[:first]) + sum(map(len, rewritten.values()))
    size += sum(entry.total - entry.noted for entry in later)
    return Deletion(change, Write(derived, witness={(folder, f"turn:{first}"): rewritten[first]}), size)


def without_copies(entries: Sequence[Entry]) -> list[Change]:
    return [
        *(Change(entry.response, clear=True) for entry in entries if entry.response),
        *(without_result(entry.repeat) for entry in entries if entry.repeat),
    ]


def _without_item(entries: Sequence[Entry], item_id: str) -> dict[int, bytes]:
    """The entries that hold the item, by their numbers, as they are without it."""
    rewritten, gone = {}, {item_id}
    for n, entry in reversed(list(enumerate(entries))):
        if len(kept := [item for item in entry.items if item["id"] not in gone]) < len(entry.items):
            rewritten[n] = Entry.encode(kept)
            gone.update(entry.replaces)  # A cut reply that this one replaced spells the item out too.
    if not rewritten:
        raise NotFound("item")
    return rewritten


async def _without_notes(responses: Sequence[str], store: Store) -> list[Change]:
    links = await store.read([(folder, "link") for folder in responses]) if responses else []
    return [
        Change(folder, remove=[f"{kind}:{decode(link)['version']}" for kind in ("note", "ids")])
        for folder, link in zip(responses, links, strict=True)
        if link
    ]
