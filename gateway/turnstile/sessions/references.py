"""Replacing each `item_reference` with the stored item that it names."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from turnstile.errors import NotFound, Refusal, StoreFull
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.entries import Entry, items_of
from turnstile.sessions.families import Link
from turnstile.sessions.holders import holder_of
from turnstile.sessions.items import Item
from turnstile.sessions.renewal import renew
from turnstile.sessions.responses import RUNNING
from turnstile.sessions.sessions import Sessions

_BATCH = 64
"""How many responses to read at once, so that other requests run in between."""


def referred_to(item: object) -> str | None:
    """The id, if this is a reference. OpenAI lets one leave out its type."""
    match item:
        case {"type": "item_reference", "id": str(item_id)}:
            return item_id
        case {"id": str(item_id), **rest} if not any(rest.values()):
            return item_id
    return None


async def resolved(
    given: Sequence[Any], field: str, sessions: Sessions, owner: str, at_hand: Iterable[Item] = ()
) -> list[Any]:
    """`at_hand` is the history that the items are to follow, in which any item can be found."""
    ids = list(map(referred_to, given))
    found = _among(at_hand, wanted := set(filter(None, ids)))
    holders = list({holder_of(item_id) for item_id in wanted - found.keys()} - {None})
    for start in range(0, len(holders), _BATCH):
        batch: list[Any] = holders[start : start + _BATCH]
        found |= await _in_responses(batch, wanted - found.keys(), sessions, owner)

    size, limit = 0, sessions.settings.max_body_size
    for index, item_id in enumerate(ids):
        if item_id is None:
            continue
        if item_id not in found and (holder := holder_of(item_id)):
            found |= await _in_conversation(holder, wanted, sessions, owner)
        if item_id not in found:
            raise Refusal(
                f"`{field}[{index}]` refers to no stored item. A reply is not stored with `store: false`, "
                'nor if its client hung up, unless `on_disconnect` is "keep".',
                field,
                HTTPStatus.NOT_FOUND,
            )
        if (size := size + len(encode(found[item_id]))) > limit:
            raise Refusal(f"`{field}` refers to more than this server's limit of {limit:d} bytes.", field)
    return [item if item_id is None else found[item_id] for item, item_id in zip(given, ids, strict=True)]


def _among(items: Iterable[Item], wanted: Collection[str]) -> dict[str, Item]:
    return {item["id"]: item for item in items if item["id"] in wanted}


async def _in_responses(
    response_ids: Sequence[str], wanted: set[str], sessions: Sessions, owner: str
) -> dict[str, Item]:
    """Most references are to output. Input may be a whole chat, so it is read only if need be."""
    folders = [sessions.responses.folder(owner, response_id) for response_id in response_ids]
    values = await sessions.store.read([(at, name) for at in folders for name in ("response", "link")])
    found: dict[str, Item] = {}
    held, in_use = {}, []
    for response_id, folder, stored, link in zip(
        response_ids, folders, values[::2], values[1::2], strict=True
    ):
        if stored and link and (response := decode(stored))["status"] not in RUNNING:
            found |= _among(response["output"], wanted)
            held[response_id] = folder
            if not Link(**decode(link)).follows_others:  # Which it must not outlive.
                in_use.append(folder)
    if rest := {holder_of(item_id) for item_id in wanted - found.keys()} & held.keys():
        for turn in filter(
            None, await sessions.store.read([(held[at], "turn") for at in held if at in rest])
        ):
            found = _among(Entry.decode(turn, None).items, wanted) | found
    with suppress(StoreFull):
        await renew(sessions.store, in_use, sessions.settings.store_ttl)
    return found


async def _in_conversation(
    conversation_id: str, wanted: set[str], sessions: Sessions, owner: str
) -> dict[str, Item]:
    try:
        conversation = await sessions.conversations.load(owner, conversation_id)
    except NotFound:
        return {}
    with suppress(StoreFull):
        await sessions.store.write(sessions.conversations.renewing(conversation))
    return _among(items_of(conversation.entries), wanted)
