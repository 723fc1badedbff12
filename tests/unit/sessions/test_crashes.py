"""What `kill -9` leaves in each store. Run as a program, this file is the process that is killed."""

import asyncio
import random
import sys
from itertools import count

import pytest

from tests.support.processes import Process, eventually
from turnstile.errors import NotFound
from turnstile.sessions.entries import items_of
from turnstile.sessions.items import from_messages, to_messages
from turnstile.sessions.leases import Lease
from turnstile.sessions.session import Session, Sessions, Storage
from turnstile.sessions.stores import open_store
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio


def turn(number):
    """Its reply is long, so that many kills land inside a write."""
    return [{"role": "user", "content": str(number)}, {"role": "assistant", "content": "owl " * 25_000}]


async def talk(url, conversation):
    sessions = Sessions(await open_store(url), Settings())
    for number in count():
        ask, reply = turn(number)
        session = Session(sessions, "owner", Storage(conversation, store=True))
        await session.open()
        session.take(from_messages([ask]), "messages", continues=False)
        response = {"id": f"{conversation}_{number}", "status": "completed"}
        await session.commit(from_messages([reply]), None, response)
        print("acknowledged", flush=True)


async def has_response(sessions, name):
    try:
        return bool(await sessions.responses.chain("owner", name))
    except NotFound:
        return False


@pytest.mark.parametrize("seed", range(4))
async def test_every_acknowledged_turn_is_there_and_no_half_turn(url, store, tmp_path, seed):
    sessions = Sessions(store, Settings())
    conversation = (await sessions.conversations.create("owner", {}, [])).id
    with Process([sys.executable, "-m", __name__, url, conversation], tmp_path / "talk.log") as talker:
        eventually(lambda: "acknowledged" in talker.log)
        await asyncio.sleep(random.Random(seed).uniform(0, 0.1))
    acknowledged = talker.log.count("acknowledged")
    # With its lock gone, a write that is still on its way cannot land between two of the reads below.
    folder = (await sessions.conversations.load("owner", conversation)).folder
    await store.write([Lease(store, folder, 1).release])

    stored = to_messages(items_of((await sessions.conversations.load("owner", conversation)).entries))
    turns = len(stored) // 2
    assert turns in (acknowledged, acknowledged + 1)
    assert stored == [message for number in range(turns) for message in turn(number)]
    responses = [await has_response(sessions, f"{conversation}_{number}") for number in range(turns + 1)]
    assert responses == [True] * turns + [False]


if __name__ == "__main__":
    asyncio.run(talk(*sys.argv[1:]))
