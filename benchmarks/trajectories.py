"""What reading a long trajectory costs another's stream: `python -m benchmarks.trajectories`."""

import asyncio
import time
from functools import partial

import httpx

from benchmarks.fleet import TURNSTILE, fleet
from benchmarks.stalls import gap_during
from benchmarks.table import cell
from tests.support.apis import assistant, request_body, user
from tests.support.prompts import END
from tests.support.script import say

TURNS, ROUNDS = 100, 15


def record(server, leaves):
    """Record a trajectory with `leaves` rollouts, and return its URL. Half of its tokens are sampled."""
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


def sleep(seconds):
    time.sleep(seconds)
    return seconds


async def row(server, title, url):
    """Each read is compared with an equally long sleep just after it, so that both see the same load."""
    rounds = []
    for _ in range(ROUNDS):
        seconds, gap = await gap_during(server, partial(read, server, url))
        _, idle = await gap_during(server, partial(sleep, seconds))
        rounds.append((1000 * seconds, 1000 * gap, 1000 * idle, gap / idle))
    print(f"| {title} | {' | '.join(map(cell, zip(*rounds, strict=True)))} |", flush=True)


async def run(server):
    print("| rollouts | read, ms | longest gap meanwhile, ms | with no read, ms | ratio |")
    print("|---|---|---|---|---|")
    for leaves in (1, 16):
        url = record(server, leaves)
        response = server.http.get(url)
        lengths = [len(rollout["token_ids"]) for rollout in response.json()["rollouts"]]
        title = f"{len(lengths)} of {max(lengths):,} tokens, {len(response.content) / 1e6:.1f} MB"
        await row(server, title, url)


if __name__ == "__main__":
    with fleet(TURNSTILE) as started:
        asyncio.run(run(started[TURNSTILE]))
