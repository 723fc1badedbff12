"""Replacing each `item_reference` with the stored item that it names."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from turnstile.errors import NotFound, Refusal, StoreFull
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.discards import mark_of
from turnstile.sessions.entries import Entry, items_of
from turnstile.sessions.families import Link
from turnstile.sessions.hangups import BEFORE_A_REFUSAL, wait_for_kept_turn
from turnstile.sessions.holders import holder_of
from turnstile.sessions.items import Item
from turnstile.sessions.renewal import renew
from turnstile.sessions.responses import RUNNING
from turnstile.sessions.sessions import Sessions

_BATCH = 64
"""How many responses to read at once, so that other requests run in between."""
_PAUSES = (0.0, 0.05, 0.1, 0.2, 0.4)
"""The pauses between searches for a response. The request may have arrived before that was stored or marked.
"""


def referred_to(item: object) -> str | None:
    """The id that `item` refers to, or None if it is no reference. OpenAI lets a reference omit its type."""
    match item:
        case {"type": "item_reference", "id": str(item_id)}:
            return item_id
        case {"id": str(item_id), **rest} if not any(rest.values()):
            return item_id
    return None


async def resolved(
    given: Sequence[Any], field: str, sessions: Sessions, owner: str, at_hand: Iterable[Item] = ()
) -> list[Any]:
    """The `given` items, with each reference replaced by the item that it names.

    `at_hand` is the history that the items will follow. It is searched before the store, and its items are
    found even if their ids name no holder.

    A discarded reply is part of no history, so a reference to one of its items is left out.
    """
    ids = list(map(referred_to, given))
    search = _Search(filter(None, ids), field, sessions, owner)
    search.among(at_hand)
    await search.in_the_store()
    items = []
    for index, (item, item_id) in enumerate(zip(given, ids, strict=True)):
        if item_id is None:
            items.append(item)
        elif item_id in search.found:
            items.append(search.found[item_id])
        elif holder_of(item_id) not in search.discarded:
            raise Refusal(
                f"`{field}[{index}]` refers to no stored item. It may have been deleted, have expired, or "
                "come from a request with `store: false`.",
                field,
                HTTPStatus.NOT_FOUND,
            )
    return items


class _Search:
    """One request's search for the items that it refers to.

    It renews the folders that it reads. Otherwise a chat that sends only references would lose its history
    when those folders expire.
    """

    def __init__(self, ids: Iterable[str], field: str, sessions: Sessions, owner: str) -> None:
        self.found: dict[str, Item] = {}
        self.discarded: set[str] = set()
        self._missing = Counter(ids)
        self._field, self._sessions, self._owner = field, sessions, owner
        self._seen: set[str] = set()
        """The holders that were found, either stored or marked as discarded."""
        self._size = 0

    @property
    def _holders(self) -> list[str]:
        """The holders of the items that are still missing, in the request's order."""
        return list(dict.fromkeys(filter(None, map(holder_of, self._missing))))

    def among(self, items: Iterable[Item]) -> None:
        for item in items:
            if times := self._missing.pop(item["id"], 0):
                self.found[item["id"]] = item
                self._size += times * len(encode(item))
        if self._size > (limit := self._sessions.settings.max_body_size):
            field = self._field
            raise Refusal(f"`{field}` refers to more than this server's limit of {limit:d} bytes.", field)

    async def in_the_store(self) -> None:
        holders = self._holders
        for start in range(0, len(holders), _BATCH):
            await self._in_responses(holders[start : start + _BATCH])
        for holder in self._holders:
            if holder not in self._seen and not (
                await self._in_conversation(holder) or await self._in_a_reply_that_is_ending(holder)
            ):
                return  # The request will be refused.

    async def _in_responses(self, response_ids: Sequence[str]) -> None:
        """Search these responses, their output first.

        Most references are to output. A response's input may be a whole chat, so it is read only if an item
        is still missing.
        """
        store, responses = self._sessions.store, self._sessions.responses
        folders = {each: responses.folder(self._owner, each) for each in response_ids}
        places = [
            place
            for each, folder in folders.items()
            for place in ((folder, "response"), (folder, "link"), mark_of(self._owner, each))
        ]
        values, in_use = await store.read(places), []
        for each, stored, link, mark in zip(folders, values[::3], values[1::3], values[2::3], strict=True):
            if stored and link and (response := decode(stored))["status"] not in RUNNING:
                self.among(response["output"])
                self._seen.add(each)
                # A response must not outlive the turns that it follows, so renew it only if it follows none.
                if not Link(**decode(link)).follows_others:
                    in_use.append(folders[each])
            elif mark:
                self.discarded.add(each)
                self._seen.add(each)
                in_use.append(mark_of(self._owner, each)[0])
        if rest := (folders.keys() & self._holders & self._seen) - self.discarded:
            for turn in filter(None, await store.read([(folders[each], "turn") for each in rest])):
                self.among(Entry.decode(turn, None).items)
        with suppress(StoreFull):
            await renew(store, in_use, self._sessions.settings.store_ttl)

    async def _in_conversation(self, conversation_id: str) -> bool:
        conversations = self._sessions.conversations
        await conversations.wait_for_kept_turn(self._owner, conversation_id)
        try:
            conversation = await conversations.load(self._owner, conversation_id)
        except NotFound:
            return False
        self.among(items_of(conversation.entries))
        with suppress(StoreFull):
            await self._sessions.store.write(conversations.renewing(conversation))
        return True

    async def _in_a_reply_that_is_ending(self, response_id: str) -> bool:
        responses = self._sessions.responses
        lease = responses.lease(responses.folder(self._owner, response_id))
        await wait_for_kept_turn(lease, BEFORE_A_REFUSAL, self._sessions.settings.commit_time)
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            await self._in_responses([response_id])
            if response_id in self._seen:
                return True
        return False
