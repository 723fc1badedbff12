"""Requests that end in every way there is, at random moments."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

from tests.support.apis import PATHS, ask, ask_later, ended, request_body
from tests.support.live import ENDLESS, live
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.sockets import raw_request

WEIGHTS = {
    "end_of_turn": 15,
    "stop": 15,
    "length": 10,
    "disconnect": 20,
    "cancelled": 20,
    "deadline": 15,
    "repetition_detected": 4,
    "stalled": 1,
}


def storm(server, count, seed):
    """Runs `count` requests, 24 at a time, and says how many were meant to end in each way."""
    dice = random.Random(seed)
    causes = dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    plans = [(cause, dice.choice(list(PATHS)), dice.random() < 0.5, dice.random() / 5) for cause in causes]
    with ThreadPoolExecutor(24) as clients:
        list(clients.map(lambda plan: _run(server, *plan), plans))
    return Counter(causes)


def _run(server, cause, api, stream, delay):
    name = uuid4().hex
    endless = {"stream": stream or cause == "stalled", "max_tokens": ENDLESS}
    script, headers = say(step_ms=5), {"X-Request-Id": name}
    if cause in ("disconnect", "stalled"):
        body = request_body(api, script, **endless)
        with raw_request(server, PATHS[api], body, headers=headers, receive_buffer=1024):
            eventually(lambda: live(server, name))
            if cause == "stalled":
                eventually(lambda: server.events(script, "end"), 300)
            time.sleep(delay)
        return
    if cause == "cancelled":
        running = ask_later(server, api, script, headers=headers, **endless)
        eventually(lambda: live(server, name))
        time.sleep(delay)
        server.http.post(f"/v1/requests/{name}/cancel").raise_for_status()
        answer = running.result()
    else:
        script, fields = {
            "end_of_turn": (say("A", "<|endoftext|>"), {}),
            "stop": (say("A", "!"), {"stop": "!"}),
            "length": (say(), {"max_tokens": 3}),
            "deadline": (script, {"max_time": delay + 1e-6}),
            "repetition_detected": (say("a", cycle=1, burst=16), {}),
        }[cause]
        answer = ask(server, api, script, **endless | fields)
    assert (answer.finish, answer.stop) == ended(api, "turn" if cause == "end_of_turn" else cause, "!")
