"""Stock vLLM, its Rust frontend and Turnstile under the same load, in one run. `make bench` runs it."""

import argparse
import asyncio
import re
from functools import partial

from benchmarks import measures
from benchmarks.client import seconds_until
from benchmarks.fleet import RUST, STOCK, TURNSTILE, fleet
from benchmarks.measures import cpu_per_token, first_token, new_conversation, streamed
from benchmarks.table import cell, head, ratio, row, sample
from benchmarks.workloads import WORD, Agent, Chat
from tests.support.qwen3 import QWEN3_FLAGS
from tests.support.script import FILLER, say

STOPS = ["\n\nUser:", "Observation:", "###", " the end", *(f"{chr(33 + n)}stop {n}" for n in range(60))]
APIS = {
    "chat with token ids": ("chat", {"return_token_ids": True}),
    "completions": ("completions", {}),
    "messages": ("messages", {}),
    "responses": ("responses", {"store": False}),
    "responses, stored": ("responses", {}),
}
PATTERNS = {
    "an ordinary pattern": [r"\n\d{1,3}\. "],
    "1,000 matches in progress": [".{1,1000}!"],
    "2,000 states that never repeat": ["[a-m].{1000}!", "[^a-m].{1000}!"],
    "a chain of 250 anchors": [r"(?:.?(?:\b|\B)){125}!"],
}
"""Each but the first uses nearly all of a request's budget for patterns."""


def each(servers, measure, *args, **fields):
    return {name: partial(measure, server, *args, **fields) for name, server in servers.items()}


def in_python(servers):
    return {name: servers[name] for name in (STOCK, TURNSTILE)}


def first_tokens(servers, title, workload):
    """Only Turnstile stores a conversation, so a stored one is compared with resending it to the others."""

    def ways(stored):
        return {
            name: first_token(server, workload(), stored=stored and name == TURNSTILE)
            for name, server in servers.items()
        }

    yield f"first token, {title}, resent, ms", 25, partial(ways, stored=False)
    yield f"first token, {title}, stored, ms", 25, partial(ways, stored=True)


def chat_rows(servers):
    """Yields each row's title, its number of rounds, and a function that prepares the ways to measure it."""
    two = in_python(servers)
    yield "first token, short chat, ms", 500, lambda: {n: first_token(s, Chat(0)) for n, s in servers.items()}
    for tokens in (1000, 10_000, 100_000):
        yield from first_tokens(servers, f"chat of {tokens:,} tokens", partial(Chat, tokens))
    yield (
        "first token, chat of 100,000 tokens, resent on responses, ms",
        9,
        lambda: {name: first_token(server, Chat(100_000), "responses") for name, server in two.items()},
    )
    for streams in (1, 64, 256):
        yield f"CPU a token, chat, {streams} at once, µs", 5, partial(each, servers, cpu_per_token, streams)
    for stops in (4, 64):
        ours = partial(cpu_per_token, servers[TURNSTILE], 64, stop=STOPS[:stops])
        ways = each(two, cpu_per_token, 64) | {TURNSTILE: ours}
        yield f"CPU a token, chat with {stops} stops, µs", 5, ways.copy
    for title, (api, fields) in APIS.items():
        yield f"CPU a token, {title}, µs", 7, partial(each, two, cpu_per_token, 64, api, **fields)
    yield "steps run after a hang-up", 9, partial(each, servers, measures.steps_after_hang_up)
    yield "first text with a long stop, ms", 5, partial(each, servers, measures.delay_by_a_stop)
    yield "frontend memory at the end, MiB", 1, partial(each, servers, measures.memory)


def agent_rows(servers):
    yield from first_tokens(servers, "agent of 130 steps", partial(Agent, 130))
    for title, (api, fields) in {"chat": ("chat", {}), **APIS}.items():
        if api != "completions" and "return_token_ids" not in fields:
            ways = each(in_python(servers), cpu_per_token, 64, api, say("<think>", *FILLER * 12), **fields)
            yield f"CPU a token, both parsers, {title}, µs", 7, ways.copy
    agent = Agent(0)
    new, script, _ = agent.step()
    task, tools = {"script": script, "messages": [*agent.history, *new]}, agent.fields["tools"]
    flat = [{"type": "function", **tool["function"]} for tool in tools]
    for api, fields in (("chat", {"tools": tools}), ("responses", {"tools": flat})):
        ways = each(in_python(servers), cpu_per_token, 64, api, **task, **fields)
        yield f"CPU a token, agent on {api}, µs", 7, ways.copy


def recording_rows(server):
    ways = {on: measures.cpu_per_step(server, Agent(130), recorded=on) for on in (True, False)}
    yield "recording, against logprobs: CPU of an agent's step after 130, ms", 15, ways.copy


def feature_rows(server):
    """Turnstile with a feature, and without it."""

    def pair(using, without):
        return {"with": using, "without": without}.copy

    async def short_turn(stored):
        fields = {"conversation": new_conversation(server)} if stored else {}
        return 1000 * await seconds_until(server, streamed(say(WORD, "<|endoftext|>"), **fields), b"[DONE]")

    async def recorded():
        return await plain(path=measures.new_trajectory(server))

    plain = partial(cpu_per_token, server, 64)
    for title, patterns in PATTERNS.items():
        scanning = partial(plain, stop_regex=patterns)
        yield f"`stop_regex`: CPU a token with {title}, µs", 5, pair(scanning, plain)
    yield "recording, against logprobs: CPU a token, µs", 7, pair(recorded, partial(plain, logprobs=True))
    yield "storing: a short turn on SQLite, ms", 50, pair(*(partial(short_turn, on) for on in (True, False)))


async def measured(rows, only):
    for title, rounds, prepare in rows:
        if re.search(only, title):
            yield title, await sample(title, rounds, prepare())


async def against_vllm(rows, only):
    head("", "stock", "Rust frontend", "Turnstile", "against stock", "against Rust")
    async for title, samples in measured(rows, only):
        stock, rust, ours = map(samples.get, (STOCK, RUST, TURNSTILE))
        row(title, cell(stock), cell(rust), cell(ours), ratio(ours, stock), ratio(ours, rust))


async def against_itself(rows, only):
    head("", "with", "without", "ratio")
    async for title, samples in measured(rows, only):
        row(title, *map(cell, samples.values()), ratio(*samples.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the titles of the rows to measure")
    parser.add_argument("--speedups", action=argparse.BooleanOptionalAction, default=True)
    asked = parser.parse_args()
    with fleet(STOCK, RUST, TURNSTILE, TURNSTILE_SPEEDUPS=asked.speedups) as servers:
        asyncio.run(against_vllm(chat_rows(servers), asked.only))
        asyncio.run(against_itself(feature_rows(servers[TURNSTILE]), asked.only))
    with fleet(STOCK, RUST, TURNSTILE, flags=QWEN3_FLAGS, TURNSTILE_SPEEDUPS=asked.speedups) as servers:
        asyncio.run(against_vllm(agent_rows(servers), asked.only))
        asyncio.run(against_itself(recording_rows(servers[TURNSTILE]), asked.only))


if __name__ == "__main__":
    main()
