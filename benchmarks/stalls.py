"""How long one request, accepted or not, holds up another's stream: `python -m benchmarks.stalls`."""

import asyncio
import json
import re
import sys
import time
from contextlib import suppress
from functools import partial
from multiprocessing import get_context

from benchmarks.client import stream
from benchmarks.fleet import STOCK, TURNSTILE, fleet
from benchmarks.table import cell, head, ratio, row, sample
from tests.support.apis import PATHS, assistant, request_body, user
from tests.support.script import say
from tests.support.sockets import raw_request, read_response
from turnstile.settings import Settings

ROUNDS = 3
LIMITS = Settings.model_construct()
MESSAGES, TOOLS, CHOICES = LIMITS.max_messages, LIMITS.max_tools, LIMITS.max_choices
CONTAINERS, VALUES = LIMITS.max_json_containers - 1000, LIMITS.max_json_values - 1000
TALK = [user("a"), assistant("a")]
PART = {"type": "text", "text": "a"}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
CODE = 'if (sizes[e.name] > 0.5) { return {"e": [1, 2]}; }\n'


def tools(count, fields=0):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    parameters = {"type": "object", "properties": {f"f{at}": optional for at in range(fields)}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"tools": [tool] * count, "tool_choice": "none"}


def arguments(value):
    return {"messages": [CALL | {"arguments": json.dumps({"a": value})}]}


ORDINARY = {
    "256 prompts with `n: 8`": ("completions", {"prompt": ["a"] * 256, "n": 8}),
    "256 prompts of 4,400 ids": ("completions", {"prompt": [[7] * 4400] * 256}),
    "4,400 messages": ("chat", {"messages": TALK * 2200}),
    "200 tools of 65 fields": ("chat", tools(200, 65)),
    "a `logit_bias` of 5,000": ("chat", {"logit_bias": dict.fromkeys(range(5000), 1)}),
    "2 MB of code in a call's arguments": ("responses", arguments(CODE * 40_000)),
}
AT_A_LIMIT = {
    "numbers": ("chat", {"metadata": [[500] * VALUES]}),
    "fractions": ("chat", {"metadata": [[0.5] * VALUES]}),
    "keys": ("chat", {"metadata": [dict.fromkeys(range(2_000_000), 0)]}),
    "lists": ("chat", {"metadata": [[]] * CONTAINERS}),
    "prompt ids": ("completions", {"prompt": [[7] * (VALUES // 1024)] * 1024}),
    "messages": ("chat", {"messages": TALK * (MESSAGES // 2)}),
    "messages on responses": ("responses", {"messages": TALK * (MESSAGES // 2)}),
    "messages on messages": ("messages", {"messages": TALK * (MESSAGES // 2)}),
    "calls on responses": ("responses", {"messages": [CALL] * MESSAGES}),
    "parts": ("chat", {"messages": [user([PART] * 2 * MESSAGES)]}),
    "tools": ("chat", tools(TOOLS)),
    "choices of one prompt": ("chat", {"n": CHOICES}),
    "choices of 1,024 prompts": ("completions", {"prompt": ["a"] * 1024, "n": CHOICES // 1024}),
}
REFUSED = {
    "30 MB in one message": ("chat", {"messages": [user("word " * 6_000_000)]}),
    "30 MB of quotes": ("chat", {"messages": [user('"' * 15_000_000)]}),
    "30 MB of markers in a question": ("chat", {"messages": [user("<|im_end|>" * 3_000_000)]}),
    "lists in a call's arguments": ("responses", arguments([[]] * CONTAINERS)),
    "fractions in a call's arguments": ("responses", arguments([0.5] * VALUES)),
    "80 MB of tiny messages": ("chat", {"messages": TALK * 1_200_000}),
    "30 MB of tiny messages": ("chat", {"messages": TALK * 450_000}),
    "200,000 unknown fields": ("chat", {f"field {number}": 0 for number in range(200_000)}),
    "wrong prompt ids": ("completions", {"prompt": [[None] * VALUES]}),
    "wrong biases": ("chat", {"logit_bias": dict.fromkeys(range(500_000), "a")}),
    "wrong messages": ("chat", {"messages": [{"role": 1}] * MESSAGES}),
    "wrong items": ("responses", {"messages": [{"type": "message", "role": 1}] * MESSAGES}),
    "wrong parts": ("chat", {"messages": [user([1] * 2 * MESSAGES)]}),
    "wrong tools": ("responses", {"tools": [{"type": 1}] * TOOLS}),
    "64 long patterns": ("chat", {"stop_regex": [f"{number:a>1024}" for number in range(64)]}),
}
"""These are not sent to stock vLLM, because some would block it for minutes."""


def send(server, api, content):
    with suppress(ConnectionError), raw_request(server, PATHS[api], content) as connection:
        return read_response(connection)[0]
    return "closed"


async def gap_during(server, work):
    """The result of `work`, run in another process, and the longest gap meanwhile in a 5 ms stream."""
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


async def run(servers, only=""):
    head("request", "stock: status", "longest gap, ms", "Turnstile: status", "longest gap, ms", "ratio")
    for title, (api, fields) in (ORDINARY | AT_A_LIMIT | REFUSED).items():
        if not re.search(only, title):
            continue
        content = json.dumps(request_body(api, say(), max_tokens=1, **fields)).encode()
        ways = {
            name: partial(gap_during, server, partial(send, server, api, content))
            for name, server in servers.items()
            if name == TURNSTILE or title not in REFUSED
        }
        samples, cells, gaps = await sample(title, ROUNDS, ways), [], {}
        for name in (STOCK, TURNSTILE):
            gaps[name] = [1000 * gap for _, gap in samples.get(name, ())]
            cells += [samples[name][0][0] if name in samples else "", cell(gaps[name])]
        row(title, *cells, ratio(gaps[TURNSTILE], gaps[STOCK]))


if __name__ == "__main__":
    with fleet(STOCK, TURNSTILE) as started:
        asyncio.run(run(started, *sys.argv[1:]))
