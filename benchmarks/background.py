"""What the events of background responses cost other streams: `python -m benchmarks.background [STORE...]`.

One plain stream is timed while 64 responses run beside it on the same server, in steps of 20 ms. The 64 are
run in three ways: as stored foreground streams, which log no events; as background responses; and as
background responses that are each resumed by a second client.
"""

import asyncio
import random
import statistics
import sys
import time
from itertools import pairwise

import httpx

from benchmarks.burst import STORES, id_in, started
from benchmarks.client import stream
from benchmarks.fleet import TURNSTILE, fleet, frontend
from benchmarks.table import cell
from tests.support.apis import PATHS, request_body

OTHERS, TOKENS, ROUNDS = 64, 200, 5
SCRIPT = {"step_ms": 20}
WAYS = ["foreground", "background", "resumed"]


async def other(server, way, client):
    body = request_body("responses", SCRIPT, stream=True, max_tokens=TOKENS, background=way != "foreground")
    async with stream(server, body, PATHS["responses"]) as (reader, _):
        response_id = id_in(await reader.readuntil(b"response.in_progress"))
        if way == "resumed":
            assert (
                "response.incomplete" in (await client.get(f"/v1/responses/{response_id}?stream=true")).text
            )
        await reader.read()


async def gaps(server):
    body, times = request_body("completions", SCRIPT, stream=True, max_tokens=TOKENS), []
    async with stream(server, body, PATHS["completions"]) as (reader, _):
        while await reader.read(2**20):
            times.append(time.perf_counter())
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


async def measure(server, way):
    """The plain stream's mean and 99th-percentile gap, the API process's CPU time, and the store's writes."""

    def spent():
        writes = server.metric("turnstile_store_latency_seconds_count", operation="write")
        return sum(frontend(server).cpu_times()[:2]), writes

    async with httpx.AsyncClient(base_url=server.url, headers=server.http.headers, timeout=120) as client:
        cpu, writes = spent()
        timed, *_ = await asyncio.gather(gaps(server), *(other(server, way, client) for _ in range(OTHERS)))
        await asyncio.sleep(0.5)  # Let the last batches of events be written.
        cpu_after, writes_after = spent()
    return (
        statistics.mean(timed),
        statistics.quantiles(timed, n=100)[-1],
        cpu_after - cpu,
        writes_after - writes,
    )


async def compare(store, server):
    await measure(server, "resumed")  # To warm up.
    rounds = [{way: await measure(server, way) for way in random.sample(WAYS, 3)} for _ in range(ROUNDS)]
    for way in WAYS[1:]:
        ratios = [cell([one[way][n] / one["foreground"][n] for one in rounds]) for n in range(3)]
        writes = cell([one[way][3] - one["foreground"][3] for one in rounds])
        print("|", " | ".join((store, way, *ratios, writes)), "|", flush=True)


if __name__ == "__main__":
    print(
        "| store | the others | mean gap | 99th percentile | CPU | more writes |\n|---|---|---|---|---|---|"
    )
    for name in sys.argv[1:] or STORES:
        with started(name) as url, fleet(TURNSTILE, TURNSTILE_STORE=url) as servers:
            asyncio.run(compare(name, servers[TURNSTILE]))
