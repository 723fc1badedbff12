"""How long one request, accepted or not, holds up another's stream: `python -m benchmarks.stalls`."""

import asyncio
import json
import time
from contextlib import suppress
from functools import partial
from multiprocessing import get_context

from benchmarks.client import stream
from benchmarks.fleet import TURNSTILE, fleet
from benchmarks.serving import cell
from tests.support.apis import PATHS, assistant, request_body, user
from tests.support.script import say
from tests.support.sockets import raw_request, read_response

ROUNDS = 5
TALK = [user("a"), assistant("a")]
PART = {"type": "text", "text": "a"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
ARGUMENTS = {
    "200,000 lists": [[]] * 200_000,
    "250,000 keys": dict.fromkeys(range(250_000), 0),
    "half a million fractions": [0.5] * 500_000,
    "a million numbers": [500] * 1_000_000,
}

CASES = {
    "80 MB of tiny messages": ("chat", {"messages": TALK * 1_200_000}),
    "30 MB of tiny messages": ("chat", {"messages": TALK * 450_000}),
    "30 MB in one message": ("chat", {"messages": [user("word " * 6_000_000)]}),
    "30 MB of accented text": ("chat", {"messages": [user("é" * 5_000_000)]}),
    "30 MB of quotes": ("chat", {"messages": [user('"' * 15_000_000)]}),
    "30 MB of markers": ("chat", {"messages": [user("a"), assistant("<|im_end|>" * 3_000_000), user("a")]}),
    "30 MB of markers in a question": ("chat", {"messages": [user("<|im_end|>" * 3_000_000)]}),
    "a million numbers": ("chat", {"metadata": [[500] * 1_000_000]}),
    "half a million fractions": ("chat", {"metadata": [[0.5] * 500_000]}),
    "a million prompt ids": ("completions", {"prompt": [7] * 1_000_000}),
    "a million wrong prompt ids": ("completions", {"prompt": [None] * 1_000_000}),
    "200,000 unknown fields": ("chat", {f"field {number}": 0 for number in range(200_000)}),
    "4,096 messages": ("chat", {"messages": TALK * 2048}),
    "4,096 messages on responses": ("responses", {"messages": TALK * 2048}),
    "4,096 calls on responses": ("responses", {"messages": [CALL] * 4096}),
    "4,096 messages on messages": ("messages", {"messages": TALK * 2048}),
    "4,096 wrong messages": ("chat", {"messages": [{"role": 1}] * 4096}),
    "4,096 wrong items": ("responses", {"messages": [{"type": "message", "role": 1}] * 4096}),
    "8,192 parts": ("chat", {"messages": [user([PART] * 8192)]}),
    "8,192 wrong parts": ("chat", {"messages": [user([1] * 8192)]}),
    "8,192 wrong tools in an item": ("responses", {"messages": [{"tools": [{}] * 8192}]}),
    "512 tools": ("chat", {"tools": [TOOL] * 512, "tool_choice": "none"}),
    "512 wrong tools": ("responses", {"tools": [{"type": 1}] * 512}),
    **{
        f"{what} in a call's arguments": (
            "responses",
            {"messages": [CALL | {"arguments": json.dumps({"a": value})}]},
        )
        for what, value in ARGUMENTS.items()
    },
    "32,000 characters of bad words": ("chat", {"bad_words": ["word " * 6400]}),
    "1,024 choices": ("chat", {"n": 1024}),
    "1,024 prompts": ("completions", {"prompt": ["a"] * 1024}),
    "64 long stops": ("chat", {"stop": [f"{number:a>1024}" for number in range(64)]}),
    "64 long patterns": ("chat", {"stop_regex": [f"{number:a>1024}" for number in range(64)]}),
}


def send(server, api, content):
    with suppress(ConnectionError), raw_request(server, PATHS[api], content) as connection:
        return read_response(connection)[0]
    return "closed"


async def gap_during(server, work):
    """What `work` gives in another process, and the longest gap meanwhile in a stream with steps of 5 ms."""
    body = request_body("completions", say(step_ms=5), stream=True, max_tokens=100_000)
    ours, theirs = get_context("fork").Pipe()
    sender = get_context("fork").Process(target=lambda: (theirs.recv(), theirs.send(work())))
    sender.start()
    async with stream(server, body, PATHS["completions"]) as (reader, _):
        await reader.readuntil(b"data:")
        ours.send("go")
        gap, last, done = 0, time.perf_counter(), False
        while not done:
            done = ours.poll()
            await reader.read(2**20)
            gap, last = max(gap, time.perf_counter() - last), time.perf_counter()
    sender.join()
    return ours.recv(), gap


async def run(server):
    print("| request | status | longest gap, ms |\n|---|---|---|")
    for title, (api, fields) in CASES.items():
        content = json.dumps(request_body(api, say(), max_tokens=1, **fields)).encode()
        sending = partial(send, server, api, content)
        statuses, gaps = zip(*[await gap_during(server, sending) for _ in range(ROUNDS)], strict=True)
        print(f"| {title} | {statuses[0]} | {cell([round(1000 * gap) for gap in gaps])} |", flush=True)


if __name__ == "__main__":
    with fleet(TURNSTILE) as started:
        asyncio.run(run(started[TURNSTILE]))
