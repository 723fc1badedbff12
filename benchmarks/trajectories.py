"""What reading a long trajectory costs another's stream: `python -m benchmarks.trajectories`."""

import asyncio
import time
from functools import partial

import httpx

from benchmarks.fleet import TURNSTILE, fleet
from benchmarks.serving import cell
from benchmarks.stalls import ROUNDS, gap_during
from tests.support.apis import assistant, request_body, user
from tests.support.prompts import END
from tests.support.script import say

TURNS = 100


def record(server, leaves):
    """Half of its tokens are sampled. The last turn has a choice for each leaf."""
    made, messages = server.http.post("/v1/trajectories").json(), []
    for turn in range(1, TURNS + 1):
        messages.append(user(f"{turn}" + " look" * 500))
        script = say(" see" * 500, END, burst=50, slope=1 / 777)
        body = request_body("chat", script, messages=messages, max_tokens=600, loop_guard=False)
        body["n"] = leaves if turn == TURNS else 1
        reply = server.http.post(f"{made['base_url']}/chat/completions", json=body).raise_for_status().json()
        messages.append(assistant(reply["choices"][0]["message"]["content"]))
    return f"{server.url}/v1/trajectories/{made['id']}"


def read(server, url):
    began = time.perf_counter()
    httpx.get(url, headers=server.http.headers, timeout=60).raise_for_status()
    return time.perf_counter() - began


async def row(server, title, work):
    times, gaps = zip(*[await gap_during(server, work) for _ in range(ROUNDS)], strict=True)
    cells = [cell([round(1000 * seconds) for seconds in column]) for column in (times, gaps)]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


async def run(server):
    print("| while another process | takes, ms | longest gap, ms |\n|---|---|---|")
    await row(server, "sleeps", lambda: time.sleep(0.2) or 0.2)
    for leaves in (1, 16):
        url = record(server, leaves)
        response = server.http.get(url)
        lengths = [len(rollout["token_ids"]) for rollout in response.json()["rollouts"]]
        title = f"reads {len(lengths)} of {max(lengths):,} tokens, {len(response.content) / 1e6:.1f} MB"
        await row(server, title, partial(read, server, url))


if __name__ == "__main__":
    with fleet(TURNSTILE) as started:
        asyncio.run(run(started[TURNSTILE]))
