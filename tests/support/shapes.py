"""Engines shaped like those in production, and ways to bring a request to a given state in one."""

import json
import random
from contextlib import contextmanager
from uuid import uuid4

from tests.support.apis import ask_later
from tests.support.checkpoint import tokenizer
from tests.support.live import live
from tests.support.processes import eventually
from tests.support.script import ids, say
from tests.support.server import FORKED, Server

CONTEXT, BLOCK = 2048, 16
BLOCKS = 130
"""A KV cache that holds one full context, and little more."""
ROOM = 8 * BLOCK
"""The tokens that a `crowded` cache has left."""
LOOP_SPAN = 256
SENTENCE = ids(" Wait, let me check that again.")
SLOPE = 1 / 64

NGRAM = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 2, "prompt_lookup_max": 3}
SPECULATING = ["--speculative-config", json.dumps(NGRAM)], {"TRITON_INTERPRET": 1}
# On a CPU, vLLM would want a NUMA node for each engine.
TWO_ENGINES = ["--api-server-count", "1", "--data-parallel-size", "2"], {"VLLM_CPU_SIM_MULTI_NUMA": 1}


def start(folder, flags=(), variables=None):
    """A reasoning model that thinks only when asked to, with a small cache."""
    return Server(
        folder,
        *("--max-model-len", CONTEXT, "--num-gpu-blocks-override", BLOCKS + 1),  # vLLM keeps one for itself.
        *("--reasoning-parser", "qwen3", "--default-chat-template-kwargs", '{"enable_thinking": false}'),
        *("--max-num-seqs", "16", *flags),
        TURNSTILE_LOOP_SPAN=LOOP_SPAN,
        **FORKED,
        **variables or {},
    )


def talking(count):
    """So many ids of `SENTENCE`, over and over, which an n-gram proposer can draft."""
    return (SENTENCE * count)[:count]


def text_of(tokens):
    return tokenizer().decode(tokens)


def logprobs(count):
    """Those of a script with `SLOPE`."""
    return [-0.5 - place * SLOPE for place in range(count)]


def on(engine):
    """The headers that send a request to this engine."""
    return {"X-Request-Id": uuid4().hex, "X-data-parallel-rank": str(engine)}


def reached(server, headers, tokens):
    """Waits until the request is with the engine and has at least so many tokens, and says how many."""

    def there():
        entry = live(server, headers["X-Request-Id"])
        return entry and entry["prompt_tokens"] and entry["generated_tokens"] >= tokens and entry

    return eventually(there, 120)["generated_tokens"]


def cancel(server, headers):
    server.http.post(f"/v1/requests/{headers['X-Request-Id']}/cancel").raise_for_status()


@contextmanager
def crowded(server, engine=0):
    """Two long prompts take all but `ROOM` of the engine's cache, and go on growing.

    vLLM preempts the newest request first. So a request that comes now is preempted before it has `ROOM`
    tokens, and one with a longer prompt has to wait. The first may come back for a moment, until its blocks
    have gone to the two. This gives a function that waits for them to take more.
    """
    length = (BLOCKS * BLOCK - ROOM) // 2 - (BLOCK - 1)  # Each has just begun its last block.
    prompts = [random.sample(range(1000, 40000), length) for _ in range(2)]
    # They pace themselves, so that the room is still there when the next request comes.
    script, headers = say(alone_ms=100), on(engine)
    fields = {"prompt": prompts, "max_tokens": CONTEXT - length, "loop_guard": False, "headers": headers}
    crowd = ask_later(server, "completions", script, **fields)
    eventually(lambda: len(server.events(script, "start")) >= 2, 120)
    try:
        yield lambda: reached(server, headers, reached(server, headers, 0) + len(prompts) * (BLOCK + 1))
    finally:
        cancel(server, headers)
    assert crowd.result().stop == "cancelled"


def preempted(server, script):
    """Waits until the request has been preempted, and says how many tokens it had made the last time."""
    return eventually(lambda: server.events(script, "preempted"), 120)[-1]["emitted"]


def booked(server, before, count=1):
    """By engine, the requests that vLLM's metrics have gained and their tokens, once there are `count`."""

    def gained():
        after = server.metrics()
        names = "vllm:request_success_total", "vllm:request_generation_tokens_sum"
        books = {
            engine: tuple(
                after(name, engine=str(engine)) - before(name, engine=str(engine)) for name in names
            )
            for engine in (0, 1)
        }
        enough = sum(requests for requests, _ in books.values()) >= count
        return enough and {engine: book for engine, book in books.items() if any(book)}

    return eventually(gained)
