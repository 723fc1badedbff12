"""What `benchmarks.serving` measures on one server. Times are in ms, and a token's CPU in µs."""

import asyncio
import time

from benchmarks.client import seconds_until, stream, whole
from benchmarks.fleet import frontend
from benchmarks.workloads import WORD
from tests.support.apis import PATHS, request_body
from tests.support.script import say
from turnstile.sessions.items import from_messages

MARK = WORD.strip().encode()


def streamed(script, api="chat", **fields):
    untagged = {name: value for name, value in script.items() if name != "tag"}
    return request_body(api, untagged, stream=True, **fields)


async def cpu_of(server, *requests):
    """The seconds of processor time that the frontend spends while `requests` run."""
    clock = ~frontend(server).pid << 3 | 2  # Linux's clock of that process's processor time.
    before = time.clock_gettime(clock)
    await asyncio.gather(*requests)
    return time.clock_gettime(clock) - before


def new_conversation(server, history=()):
    name, items = server.http.post("/v1/conversations", json={}).json()["id"], from_messages(history)
    for start in range(0, len(items), 100):
        some = items[start : start + 100]
        server.http.post(f"/v1/conversations/{name}/items", json={"items": some}).raise_for_status()
    return name


def new_trajectory(server):
    """Create a trajectory, and return the path at which a chat is recorded in it."""
    return f"/v1/trajectories/{server.http.post('/v1/trajectories').json()['id']}{PATHS['chat']}"


def first_token(server, workload, api="chat", *, stored=False):
    """A function that takes one more turn and times its first token.

    If the workload has no history, every turn starts a new conversation.
    """
    messages, fields = list(workload.history), dict(workload.fields)
    if stored:
        fields["conversation"] = new_conversation(server, messages)

    async def take():
        new, script, reply = workload.step()
        body = streamed(script, api, messages=new if stored else [*messages, *new], max_tokens=400, **fields)
        # Slow the engine after the first token, or it would take a core from the frontend.
        if len(script["say"]) > 2:
            body["vllm_xargs"]["later_ms"] = 2
        messages.extend([*new, reply] if messages else ())
        return 1000 * await seconds_until(server, body, MARK, PATHS[api])

    return take


async def cpu_per_token(server, streams, api="chat", script=None, path=None, **fields):
    """The frontend's CPU time a token, with steps of 20 ms. Without a `script`, a reply is 150 words."""
    tokens = len(script["say"]) if script else 150
    body = streamed((script or say()) | {"step_ms": 20}, api, max_tokens=tokens, **fields)
    seconds = await cpu_of(server, *(whole(server, body, path or PATHS[api]) for _ in range(streams)))
    return 1e6 * seconds / (streams * tokens)


def cpu_per_step(server, workload, *, recorded):
    """A function that takes one more step of an agent, and returns the frontend's CPU time for it.

    A step that is not recorded asks for logprobs, as a trainer without trajectories would.
    """
    messages, path = list(workload.history), new_trajectory(server) if recorded else PATHS["chat"]

    async def take():
        new, script, reply = workload.step()
        fields = {
            "messages": [*messages, *new],
            "max_tokens": 400,
            "logprobs": not recorded,
            **workload.fields,
        }
        messages.extend([*new, reply])
        return 1000 * await cpu_of(server, whole(server, streamed(script | {"step_ms": 2}, **fields), path))

    return take


async def steps_after_hang_up(server):
    script = say(WORD, cycle=1, step_ms=20)
    async with stream(server, request_body("chat", script, stream=True, max_tokens=500)) as (reader, _):
        for _ in range(5):
            await reader.readuntil(MARK)
    return await asyncio.to_thread(server.emitted, script) - 5


async def delay_by_a_stop(server):
    """The time to the first word, with steps of 20 ms and a stop of 40 characters."""
    body = streamed(say(WORD, step_ms=20), max_tokens=16, stop="#" * 40)
    return 1000 * await seconds_until(server, body, b'"content":" ')


async def memory(server):
    return frontend(server).memory_info().rss / 2**20
