"""What a long history costs the store: `python -m benchmarks.growth`."""

import asyncio
import random
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.fleet import TURNSTILE, fleet
from tests.support.apis import ask, assistant, user
from tests.support.processes import Valkey
from tests.support.prompts import END, SAMPLED
from tests.support.script import say
from tests.unit.sessions.turns import Metered, everything
from turnstile.sessions.items import from_messages
from turnstile.sessions.session import Session, Sessions, Storage
from turnstile.sessions.stores import open_store
from turnstile.settings import Settings

WORDS = ["owl", "barn", "night", "field", "mouse", "flies", "over", "the", "quiet", "hunts"]


async def long_chain(url):
    """With no engine, so that all the time is that of loading and committing."""
    store = Metered(await open_store(url))
    sessions, times = Sessions(store, Settings()), []
    for turn in range(1, 4001):
        store.work.clear()
        began = time.perf_counter()
        session = Session(sessions, "owner", Storage(None, str(turn - 1) if turn > 1 else None, store=True))
        await session.open()
        session.take(from_messages([user("Go on.")]), "input", continues=False)
        await session.commit(
            from_messages([assistant("Yes.")]), None, {"id": str(turn), "status": "completed"}
        )
        times.append(1000 * (time.perf_counter() - began))
        if turn in (100, 4000):
            print(f"turn {turn}: {dict(store.work)}, {statistics.median(times[-20:]):.1f} ms")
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
        asyncio.run(long_chain(valkey.url))
