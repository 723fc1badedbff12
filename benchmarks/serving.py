"""Stock vLLM, its Rust frontend and Turnstile under the same load, in one run. `make bench` runs it.

The frontends take turns in random order, so that drift hits them alike. A cell is the median of
the rounds, with the least and the greatest; a ratio is the median of each round's ratio to stock.
"""

import asyncio
import random
import statistics
import time
from functools import partial

from benchmarks.client import seconds_until, stream, whole
from benchmarks.fleet import RUST, STOCK, TURNSTILE, fleet, frontend
from tests.support.apis import PATHS, assistant, request_body, user
from tests.support.checkpoint import tokenizer
from tests.support.script import say

WORD, MARK = " owl", b" owl"
TOKENS_A_MESSAGE = 250
STOPS = ["\n\nUser:", "Observation:", "###", " the end", *(f"{chr(33 + n)}stop {n}" for n in range(60))]
NO_SHORT_CUT = {
    "chat with token ids": ("chat", {"return_token_ids": True}),
    "messages": ("messages", {}),
    "responses": ("responses", {"store": False}),
    "completions": ("completions", {}),
    "responses, stored": ("responses", {}),
}
PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]


def streamed(script, api="chat", **fields):
    script.pop("tag")
    return request_body(api, script, stream=True, **fields)


def transcript(tokens):
    dice = random.Random(tokens)
    words = [word for token in range(1000, 20000) if (word := tokenizer().decode([token]))[1:].isalpha()]
    words = [word for word in words if word.startswith(" ")]
    texts = ["".join(dice.choices(words, k=TOKENS_A_MESSAGE - 5)) for _ in range(tokens // TOKENS_A_MESSAGE)]
    return [(user, assistant)[index % 2](text) for index, text in enumerate(texts)]


def next_turn(server, history, api="chat", *, stored=False):
    """Each call takes one more turn of the conversation, and gives its time to the first token in ms."""
    messages, fields = list(history), {}
    if stored:
        conversations = server.openai().conversations
        fields["conversation"] = conversations.create().id
        for start in range(0, len(history), 100):
            conversations.items.create(fields["conversation"], items=history[start : start + 100])

    async def take():
        messages.append(user(f"And question {len(messages)}?"))
        sent = messages[-1:] if stored else messages
        body = streamed(say(WORD, "<|endoftext|>"), api, messages=sent, **fields)
        seconds = await seconds_until(server, body, MARK, PATHS[api])
        messages[len(messages) if history else 0 :] = [assistant(WORD)] if history else []
        return 1000 * seconds

    return take


async def cpu_per_token(server, streams, api="chat", **fields):
    """Microseconds of the frontend's processor time, with steps of 20 ms."""
    tokens, process = 150, frontend(server)
    body = streamed(say(step_ms=20), api, max_tokens=tokens, **fields)
    before = time.clock_gettime(~process.pid << 3 | 2)  # Linux's clock of that process's processor time.
    await asyncio.gather(*(whole(server, body, PATHS[api]) for _ in range(streams)))
    return 1e6 * (time.clock_gettime(~process.pid << 3 | 2) - before) / (streams * tokens)


async def steps_after_hang_up(server):
    script = say(WORD, cycle=1, step_ms=20)
    async with stream(server, request_body("chat", script, stream=True, max_tokens=500)) as (reader, _):
        for _ in range(5):
            await reader.readuntil(MARK)
    return await asyncio.to_thread(server.emitted, script) - 5


async def delay_by_a_stop(server):
    """Milliseconds to the first word, with steps of 20 ms and a stop of 40 characters."""
    return 1000 * await seconds_until(
        server, streamed(say(WORD, step_ms=20), max_tokens=16, stop="#" * 40), b'"content":" '
    )


async def memory(server):
    return frontend(server).memory_info().rss / 2**20


def cell(values):
    median, least, most = (f"{float(f'{pick(values):.3g}'):g}" for pick in (statistics.median, min, max))
    return median if least == most else f"{median} ({least} to {most})"


async def compare(title, rounds, **ways):
    """Print one row. The first round warms the caches, and is left out."""
    samples = {name: [] for name in ways}
    dice = random.Random(title)
    for _ in range(rounds + 1):
        for name in dice.sample(list(ways), len(ways)):
            samples[name].append(await ways[name]())
    samples = {name: values[1:] for name, values in samples.items()}
    cells = [
        cell(values) if values else "" for values in (samples.get(name) for name in (STOCK, RUST, TURNSTILE))
    ]
    ratios = [
        ours / theirs for ours, theirs in zip(samples[TURNSTILE], samples[STOCK], strict=True) if theirs
    ]
    ratio = f"{statistics.median(ratios):.2f}x" if ratios else ""
    print("|", " | ".join([title, *cells, ratio]), "|", flush=True)


async def compare_without_short_cut(servers, title, api, **fields):
    ways = {name: partial(cpu_per_token, servers[name], 64, api, **fields) for name in (STOCK, TURNSTILE)}
    await compare(f"CPU a token, 64 at once, {title}, µs", 15, **ways)


async def run(servers):
    def each(measure, *args):
        return {name: partial(measure, server, *args) for name, server in servers.items()}

    print("| | stock | Rust frontend | Turnstile | against stock |\n|---|---|---|---|---|")
    await compare(
        "first token, short chat, ms", 500, **{name: next_turn(servers[name], []) for name in servers}
    )
    for tokens in (1000, 10_000, 100_000):
        history = transcript(tokens)
        resent = {name: next_turn(server, history) for name, server in servers.items()}
        await compare(f"first token, {tokens:,} tokens resent, ms", 15, **resent)
        stored = next_turn(servers[TURNSTILE], history, stored=True)
        await compare(f"first token, {tokens:,} tokens stored, ms", 15, stock=resent[STOCK], turnstile=stored)
    resent = {name: next_turn(servers[name], history, "responses") for name in (STOCK, TURNSTILE)}
    await compare(f"first token, {tokens:,} tokens resent on responses, ms", 15, **resent)
    for streams in (1, 64, 256):
        await compare(f"CPU a token, {streams} at once, µs", 7, **each(cpu_per_token, streams))
    for stops in (4, 64):
        # Stock takes no more than four stops, so these are against stock with none.
        await compare(
            f"CPU a token, 64 at once with {stops} stops, µs",
            7,
            stock=partial(cpu_per_token, servers[STOCK], 64),
            turnstile=partial(cpu_per_token, servers[TURNSTILE], 64, stop=STOPS[:stops]),
        )
    for title, (api, fields) in NO_SHORT_CUT.items():
        await compare_without_short_cut(servers, title, api, **fields)
    await compare("steps run after a hang-up", 9, **each(steps_after_hang_up))
    await compare("first text with a long stop, ms", 5, **each(delay_by_a_stop))
    await compare("frontend memory at the end, MiB", 1, **each(memory))


async def store_cost(server):
    """From request to last byte, in a new conversation against in none."""
    differences = []
    for _ in range(50):
        conversation = server.http.post("/v1/conversations", json={}).json()["id"]
        plain, stored = [
            await seconds_until(server, streamed(say(WORD, "<|endoftext|>"), **fields), b"[DONE]")
            for fields in ({}, {"conversation": conversation})
        ]
        differences.append(1000 * (stored - plain))
    return statistics.median(differences)


if __name__ == "__main__":
    with fleet(STOCK, RUST, TURNSTILE) as started:
        asyncio.run(run(started))
        cost = asyncio.run(store_cost(started[TURNSTILE]))
    with fleet(STOCK, TURNSTILE, flags=PARSERS) as started:
        asyncio.run(compare_without_short_cut(started, "chat with tool and reasoning parsers", "chat"))
    print(f"\nThe store adds {cost:.1f} ms to a short turn, on SQLite.")
