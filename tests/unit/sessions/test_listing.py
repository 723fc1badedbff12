"""Listing an owner's conversations."""

import time
from dataclasses import asdict
from uuid import uuid4

import pytest

from turnstile.errors import NotFound
from turnstile.sessions.codec import encode
from turnstile.sessions.conversations import Conversations, Head
from turnstile.sessions.listing import conversation_folder
from turnstile.sessions.stores import Change
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio


@pytest.fixture
def conversations(store):
    return Conversations(store, Settings())


@pytest.fixture
async def made(store, conversations, monkeypatch):
    """Conversations over several hours, oldest first. Every third is unindexed, as in the first release."""
    ids, start = [], time.time_ns()
    for number in range(15):
        now = start - (15 - number) * 1500 * 10**9
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda now=now: now)
            await conversations.create("another", {}, [])
            if number % 3:
                head = await conversations.create("owner", {}, [])
            else:
                head = Head(f"conv_{uuid4().hex}", now // 10**9, {})
                put = {"head": encode(asdict(head))}
                await store.write([Change(conversation_folder("owner", head.id), put=put, ttl=60)])
        ids.append(head.id)
    return ids


@pytest.mark.parametrize("newest_first", [True, False])
async def test_pages_give_each_of_the_owners_once_and_in_order(conversations, made, newest_first):
    listed = [None]
    while page := await conversations.page("owner", listed[-1], 4, newest_first=newest_first):
        listed += [head.id for head in page]
    assert listed[1:] == (made[::-1] if newest_first else made)


async def test_a_page_can_follow_one_that_has_been_deleted(conversations, made):
    for deleted in made[3:6]:
        await conversations.delete("owner", deleted)
    assert [head.id for head in await conversations.page("owner", made[5], 9, newest_first=True)] == made[
        2::-1
    ]


async def test_another_owners_id_marks_no_place(conversations, made):
    for foreign in made[:2]:
        with pytest.raises(NotFound):
            await conversations.page("another", foreign, 9, newest_first=True)
