"""Servers started from the chart's own command and environment: a rollout, the probes, and the metrics."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import pytest

from tests.ops.chart import FLAGS, QUICK_START, Pod, render
from tests.ops.proxies import Balancer
from tests.ops.traffic import read_until, stored_texts, streaming
from tests.support.apis import ask, ask_later, assistant, user
from tests.support.checkpoint import prompt_ids, write_checkpoint
from tests.support.processes import Valkey, eventually, free_port, program
from tests.support.script import say
from tests.support.server import KEY, NAME, OTHER_KEY

USERS = 3
LONG = 400
"""Tokens, of 30 ms each, in a reply that outlasts the preStop pause."""

PODS = {
    "old": {},
    "other old": {},
    "impatient": {"settings": {"stuck_time": "2s"}, "apiKeys": {"existingSecret": "keys", "keys": ["one"]}},
    "two processes": {"extraArgs": [*FLAGS, "--api-server-count", 2]},
}


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    """On one Valkey. Starts are slow, so all begin at once, and the new pods serve later tests too."""
    program("traefik")
    checkpoint = write_checkpoint(tmp_path_factory.mktemp("checkpoint"))
    with ExitStack() as stack:
        valkey = stack.enter_context(Valkey(tmp_path_factory.mktemp("valkey")))
        secrets = {"keys": {"one": KEY, "other": OTHER_KEY}, "valkey": {"url": valkey.url}}
        values = {
            "model": str(checkpoint),
            "servedModelName": NAME,
            "extraArgs": FLAGS,
            "host": "127.0.0.1",
            "replicaCount": 2,
            "drainSeconds": 100,
            "gpu": {"count": 0},
            "apiKeys": {"existingSecret": "keys", "keys": ["one", "other"]},
            "store": {"valkey": {"existingSecret": "valkey"}},
            "env": QUICK_START,
        }
        started = {}
        for name, own in PODS.items():
            manifests = render(values | own | {"port": free_port()})
            started[name] = stack.enter_context(Pod(tmp_path_factory.mktemp("pod"), manifests, secrets))
        yield {name: pod.started() for name, pod in started.items()}


def converse(proxy, turns, stop):
    """One user's conversation, which never retries. Notes each turn in `turns`, and gives its id."""
    conversation = proxy.http.post("/v1/conversations", json={}).raise_for_status().json()["id"]
    for number in range(300):  # The context holds no more.
        question, reply = f"Q{number}?", f"A{number}."
        script = say(reply, "<|im_end|>", step_ms=10)
        api, stream = ("chat", "responses")[number % 2], number % 3 > 0
        answer = ask(proxy, api, script, messages=[user(question)], conversation=conversation, stream=stream)
        assert (answer.text, answer.error) == (reply, None)
        turns.append((question, reply, script))
        if stop.wait(0.3):
            break
    return conversation


def long_reply_from(pod, proxy):
    """The proxy picks the pod, so ask until it picks this one. Gives every reply asked for."""
    replies = []
    while True:
        script = say(step_ms=30)
        replies.append(ask_later(proxy, "chat", script, stream=True, max_tokens=LONG))
        eventually(lambda script=script: any(p.events(script, "start") for p in proxy.pods), 120)
        if pod.events(script, "start"):
            return replies


def test_a_rolling_restart_fails_no_request_and_loses_no_turn(pods, tmp_path):
    old, new = [pods["old"], pods["other old"]], [pods["impatient"], pods["two processes"]]
    histories, stop, long_replies = [[] for _ in range(USERS)], Event(), []
    with Balancer(tmp_path) as proxy, ThreadPoolExecutor(USERS) as pool, ExitStack() as stack:
        stack.callback(stop.set)
        proxy.route_to(old)
        users = [pool.submit(converse, proxy, turns, stop) for turns in histories]

        def served_by(pod):
            for finished in filter(lambda future: future.done(), users):
                finished.result()
            return any(pod.events(script, "start") for turns in histories for *_, script in turns[-3:])

        for leaving, joining in zip(old, new, strict=True):
            eventually(lambda pod=leaving: served_by(pod), 120)
            proxy.route_to([*proxy.pods, joining])
            eventually(lambda pod=joining: served_by(pod), 120)
            long_replies += long_reply_from(leaving, proxy)
            proxy.route_to([pod for pod in proxy.pods if pod is not leaving])
            time.sleep(leaving.container["lifecycle"]["preStop"]["sleep"]["seconds"])
            leaving.terminate()
            assert leaving.process.wait(leaving.grace) == 0, leaving.log
        stop.set()

        assert any(re.search(r"Draining [1-9]\d* live", pod.log) for pod in old), "nothing was in flight"
        endings = {(answer.tokens, answer.stop) for answer in (reply.result() for reply in long_replies)}
        assert endings == {(LONG, None)}
        for conversation, turns in zip(users, histories, strict=True):
            stored = stored_texts(proxy, conversation.result())
            texts = [text for turn in turns for text in turn[:2]]
            assert stored == texts
            transcript = [(user, assistant)[index % 2](text) for index, text in enumerate(texts[:-1])]
            (given,) = [event for pod in pods.values() for event in pod.events(turns[-1][2], "start")]
            assert given["prompt"] == prompt_ids(transcript)


@pytest.mark.parametrize(
    ("pod", "key", "status"),
    [
        ("impatient", KEY, 200),
        ("impatient", OTHER_KEY, 401),
        ("two processes", KEY, 200),
        ("two processes", OTHER_KEY, 200),
        ("two processes", "$(API_KEY_0)", 401),
    ],
)
def test_only_the_secrets_keys_are_accepted(pods, pod, key, status):
    assert pods[pod].http.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == status


def test_metrics_add_up_across_api_processes(pods):
    pod = pods["two processes"]
    pod.http.headers["Connection"] = "close"  # Each connection belongs to one process.

    def totals():
        metric = pod.metrics()
        return [
            metric("turnstile_endings_total", cause="repetition_detected"),
            metric("turnstile_aborts_total", cause="repetition_detected"),
            metric("turnstile_prompt_cached_ratio_count"),
            metric("vllm:request_success_total"),
            metric("vllm:e2e_request_latency_seconds_count"),
        ]

    expected = totals()

    def both_have_served():
        script = say(" again and", cycle=1, burst=16)
        for reply in [ask_later(pod, "chat", script, max_tokens=4000) for _ in range(4)]:
            assert reply.result().stop == "repetition_detected"
        expected[:] = [total + 4 for total in expected]
        return len(set(re.findall(r"pid=(\d+).*cause=repetition_detected", pod.log))) == 2

    eventually(both_have_served, 120)
    eventually(lambda: totals() == expected)
    assert [totals() for _ in range(10)] == [expected] * 10


@contextmanager
def frozen_engine(pod):
    engine = int(re.search(r"EngineCore\S* pid=(\d+)", pod.log)[1])
    os.kill(engine, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(engine, signal.SIGCONT)


def test_the_probes_restart_a_stuck_pod_and_spare_a_draining_one(pods):
    """This ends the pod, so it comes last."""
    pod = pods["impatient"]

    def becomes(*, ready, live):
        eventually(lambda: (pod.passes("readiness"), pod.passes("liveness")) == (ready, live), 60)

    becomes(ready=True, live=True)
    with streaming(pod, say("Hello", step_ms=20)) as lines:
        read_until(lines, "Hello")
        with frozen_engine(pod):
            becomes(ready=False, live=False)
            assert pod.metric("http_requests_total", handler="/live", status="5xx"), "the alert needs this"
        becomes(ready=True, live=True)
        pod.terminate()
        becomes(ready=False, live=True)
        assert pod.http.get("/ready").json() == {"status": "draining"}
    assert pod.process.wait(pod.grace) == 0, pod.log
