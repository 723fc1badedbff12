"""What to delete together with an item of a conversation.

The item's text is also in the stored response of its turn, in the token ids of that turn and of every later
one, and perhaps in the results that are recorded under an `Idempotency-Key`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from turnstile.errors import NotFound
from turnstile.sessions.codec import decode
from turnstile.sessions.entries import Entry, items_of
from turnstile.sessions.families import Link
from turnstile.sessions.items import Item, is_reply, thoughts_for
from turnstile.sessions.repeats import without_result
from turnstile.sessions.stores import Change, Store
from turnstile.sessions.writes import Write

_BATCH = 256


@dataclass(frozen=True, slots=True)
class _Deletion:
    change: Change
    """The change to the conversation's own folder."""
    derived: Write
    """The changes to other folders. Its witness stands for the whole deletion."""
    size: int
    """The conversation's size afterwards, in bytes."""


def deletion_of(
    item_id: str, folder: str, entries: Sequence[Entry], versions: Mapping[str, str]
) -> _Deletion:
    """Plan the deletion of an item from the conversation in `folder`. `versions` is from `responses_of`."""
    rewritten = _without_item(entries, item_id)
    first = min(rewritten)
    later = [entry for n, entry in enumerate(entries) if n > first and n not in rewritten]
    change = Change(
        folder,
        remove=[f"{kind}:{n}" for n in range(first, len(entries)) for kind in ("note", "ids")],
        put={f"turn:{n}": entry for n, entry in rewritten.items()},
        essential=True,
    )
    derived = [without_result(entry.repeat) for entry in entries[first:] if entry.repeat]
    for n, entry in enumerate(entries[first:], first):
        if entry.response and (version := versions.get(entry.response)):
            if n in rewritten:
                derived.append(Change(entry.response, clear=True))
            elif entry.note:
                derived.append(Change(entry.response, remove=[f"note:{version}", f"ids:{version}"]))
    size = sum(entry.total for entry in entries[:first]) + sum(map(len, rewritten.values()))
    size += sum(entry.total - entry.noted for entry in later)
    return _Deletion(change, Write(derived, witness={(folder, f"turn:{first}"): rewritten[first]}), size)


def _without_item(entries: Sequence[Entry], item_id: str) -> dict[int, bytes]:
    """Each entry that holds the item, encoded again without it, by the entry's number."""
    thoughts = _thoughts_only_for(item_id, items_of(entries))
    rewritten, gone = {}, {item_id, *thoughts}
    for n, entry in reversed(list(enumerate(entries))):
        if len(kept := [item for item in entry.items if item["id"] not in gone]) < len(entry.items):
            rewritten[n] = Entry.encode(kept, deleted=[*entry.deleted, *thoughts])
            gone.update(entry.replaces)  # The cut reply that this entry replaced holds the same text.
    if not rewritten:
        raise NotFound("item")
    return rewritten


def _thoughts_only_for(item_id: str, items: Sequence[Item]) -> list[str]:
    """The ids of the reasoning before the item, if nothing else of its reply would be left."""
    for index, (item, after) in enumerate(pairwise([*items, {}])):
        if item["id"] == item_id and (not is_reply(after) or after["type"] == "reasoning"):
            return [thought["id"] for thought in thoughts_for(items, index)]
    return []


async def responses_of(conversation_id: str, folders: Sequence[str], store: Store) -> dict[str, str]:
    """Those of the response `folders` that still hold a turn of this conversation, each with its version.

    A caller may have used a response's id again, so a folder may now hold an unrelated response.
    """
    versions = {}
    for start in range(0, len(folders), _BATCH):
        batch = folders[start : start + _BATCH]
        for folder, stored in zip(batch, await store.read([(at, "link") for at in batch]), strict=True):
            link = Link(**decode(stored)) if stored else Link()
            if link.conversation and link.conversation[0] == conversation_id and not link.ancestors:
                versions[folder] = link.version
    return versions
