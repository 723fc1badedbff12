"""Whether load alone can make a store lose replies: `python -m benchmarks.burst [sqlite valkey postgresql]`.

On each store, one server takes 1,000 plain Responses streams at once, with `store: false` and then stored.
It then gets SIGTERM with 900 background responses running. What it kept is read from the store itself.
"""

import asyncio
import json
import re
import resource
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.client import whole
from benchmarks.fleet import TURNSTILE, fleet
from tests.support.apis import PATHS, request_body
from tests.support.live import ENDLESS
from tests.support.postgres import Postgres
from tests.support.processes import Valkey
from turnstile.sessions.stores import open_store

STREAMS, TOKENS, BACKGROUND = 1000, 32, 900
STORES = ["sqlite", "valkey", "postgresql"]


@contextmanager
def started(store):
    with TemporaryDirectory() as temporary:
        if store == "sqlite":
            yield f"sqlite:///{temporary}/store.db"
        else:
            with {"valkey": Valkey, "postgresql": Postgres}[store](Path(temporary)) as server:
                yield server.url


async def at_once(server, count, script=None, **fields):
    """Send `count` requests at once. Returns the answers that were not refusals, and the total seconds."""

    async def answer():
        try:
            return await whole(server, request_body("responses", script, **fields), PATHS["responses"])
        except AssertionError:
            return None

    began = time.perf_counter()
    answers = await asyncio.gather(*(answer() for _ in range(count)))
    return list(filter(None, answers)), time.perf_counter() - began


def id_in(answer):
    return re.search(rb'"id": ?"(resp_\w+)"', answer)[1].decode()


async def kept(url):
    """The ids of the responses that are stored with their ending."""
    store = await open_store(url, timeout=60)
    try:
        places = [(folder, "response") async for page in store.scan("response:") for folder in page]
        responses = map(json.loads, await store.read(places))
        return {response["id"] for response in responses if response["status"] in ("completed", "incomplete")}
    finally:
        await store.close()


async def measure(server, url):
    streams = {"stream": True, "max_tokens": TOKENS}
    await at_once(server, 100, **streams)  # To warm up.
    unstored, baseline = await at_once(server, STREAMS, store=False, **streams)
    assert len(unstored) == STREAMS
    answers, seconds = await at_once(server, STREAMS, **streams)
    ended = {id_in(answer) for answer in answers if re.search(b"response.(completed|incomplete)", answer)}
    burst = STREAMS - len(answers), len(answers) - len(ended & await kept(url)), f"{seconds / baseline:.2f}"

    running, _ = await at_once(server, BACKGROUND, {"step_ms": 200}, background=True, max_tokens=ENDLESS)
    server.process.send_signal(signal.SIGTERM)
    status = await asyncio.to_thread(server.process.wait, 600)
    return *burst, BACKGROUND - len(running), len(set(map(id_in, running)) - await kept(url)), status


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(
        "| store | streams refused | replies lost | time, to `store: false` "
        "| background refused | lost at SIGTERM | exit status |\n|---|---|---|---|---|---|---|"
    )
    for name in sys.argv[1:] or STORES:
        with (
            started(name) as url,
            fleet(TURNSTILE, TURNSTILE_STORE=url, TURNSTILE_DRAIN_TIME="2s") as servers,
        ):
            row = asyncio.run(measure(servers[TURNSTILE], url))
        print("|", " | ".join(map(str, (name, *row))), "|", flush=True)
