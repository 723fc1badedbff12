"""What a long history costs the store: `python -m benchmarks.growth`."""

import asyncio
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from benchmarks.fleet import TURNSTILE, fleet
from benchmarks.table import cell, head, ratio, row, sample
from tests.support.apis import ask, assistant, user
from tests.support.processes import Valkey
from tests.support.prompts import END, SAMPLED
from tests.support.script import say
from tests.unit.sessions.turns import Metered, everything
from turnstile.sessions.items import from_messages
from turnstile.sessions.session import Session, Sessions, Storage
from turnstile.sessions.stores import open_store
from turnstile.settings import Settings

ROUNDS = 50
WORDS = ["owl", "barn", "night", "field", "mouse", "flies", "over", "the", "quiet", "hunts"]


class History:
    """A conversation, or a chain if none is given. There is no engine, so a turn only loads and commits."""

    def __init__(self, sessions, conversation=None):
        self.sessions, self.conversation, self.last = sessions, conversation, None

    async def take(self):
        """One more turn. Returns its processor time in ms."""
        began, previous = time.process_time(), None if self.conversation else self.last
        session = Session(self.sessions, "owner", Storage(self.conversation, previous, store=True))
        await session.open()
        session.take(from_messages([user("Go on.")]), "input", continues=False)
        self.last = uuid4().hex
        await session.commit(
            from_messages([assistant("Yes.")]), None, {"id": self.last, "status": "completed"}
        )
        await session.close()
        return 1000 * (time.process_time() - began)


async def long_histories(url):
    store = Metered(await open_store(url))
    sessions, taken = Sessions(store, Settings()), 0
    conversation = await sessions.conversations.create("owner", {}, [])
    ways = {"chain": History(sessions).take, "conversation": History(sessions, conversation.id).take}
    head("turns", "CPU of a chain's turn, ms", "of a conversation's", "ratio", "a chain's calls", "its bytes")
    for turns in (100, 4000):
        await sample("growing", turns - taken - ROUNDS - 3, ways)
        chain, other = (await sample("measuring", ROUNDS, ways)).values()
        store.work.clear()
        await ways["chain"]()
        row(turns, cell(chain), cell(other), ratio(chain, other), store.work["calls"], store.work["bytes"])
        await ways["conversation"]()
        taken = turns
    await store.store.close()


async def stored_bytes(url):
    store = await open_store(url)
    size = len(await everything(store))
    await store.close()
    return size


def with_a_clock(url):
    with fleet(TURNSTILE, TURNSTILE_STORE=url) as servers:
        for instructions in ("Be brief.", "It is minute {}. Be brief."):
            before, previous = asyncio.run(stored_bytes(url)), None
            for turn in range(200):
                question = user(" ".join(random.Random(turn).choices(WORDS, k=400)))
                fields = {"instructions": instructions.format(turn), "previous_response_id": previous}
                previous = ask(
                    servers[TURNSTILE],
                    "responses",
                    say("Yes.", END),
                    messages=[question],
                    history=SAMPLED,
                    **fields,
                ).id
            print(f"{instructions!r}: {(asyncio.run(stored_bytes(url)) - before) / 1e6:.2f} MB")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary, Valkey(Path(temporary)) as valkey:
        with_a_clock(valkey.url)
        asyncio.run(long_histories(valkey.url))
