"""Marks for streamed responses that were discarded after their clients had seen the ids of their items.

Vercel's AI SDK refers to those items in every later request of the chat, so answering with a 404 would end
the chat for good. A mark lets `references` tell such an item from one that is unknown.

    discarded:HASH    owner    the only value; the folder's existence is the mark
"""

from contextlib import suppress

from turnstile.errors import Unavailable
from turnstile.sessions.codec import folder_of
from turnstile.sessions.stores import Change, Place, Store


def mark_of(owner: str, response_id: str) -> Place:
    return folder_of("discarded", owner, response_id), "owner"


async def mark_discarded(store: Store, owner: str, response_id: str, ttl: float) -> None:
    folder, name = mark_of(owner, response_id)
    with suppress(Unavailable):
        await store.write([Change(folder, put={name: owner.encode()}, ttl=ttl)])
