"""An engine that is slow, then paused, then frozen, then dead. It runs a shipped template, by name."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest

from tests.support import admin_calls
from tests.support.apis import PATHS, ask, ask_later, user
from tests.support.checkpoint import tokenizer, write_checkpoint
from tests.support.live import ENDLESS, Running
from tests.support.processes import eventually
from tests.support.prompts import prompt_for
from tests.support.script import ids, looping, say
from tests.support.server import FORKED, SCRIPTED, Server

FLAGS = ["--chat-template", "vicuna", "--max-num-batched-tokens", "256", "--reasoning-parser", "qwen3"]
STUCK_TIME = 3
VARIABLES = {"TURNSTILE_STUCK_TIME": f"{STUCK_TIME}s", "VLLM_SERVER_DEV_MODE": 1}
SERVING, STUCK = (200, "ready", 200, "live"), (503, "stuck", 503, "stuck")


@pytest.fixture(scope="module")
def doomed(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("doomed")
    model = write_checkpoint(folder / "checkpoint", adds_bos=True)
    flags = [*SCRIPTED, *FLAGS, *admin_calls.FLAGS, *receiver.flags]
    with Server(folder, *flags, model=model, **VARIABLES, **FORKED, **receiver.variables) as started:
        yield started


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    with Server(folder, "--api-server-count", "2", *admin_calls.FLAGS, **VARIABLES, **FORKED) as started:
        eventually(lambda: started.log.count("Application startup complete") == 2, 300)
        yield started


def engine_of(server):
    return psutil.Process(int(re.search(r"EngineCore\w* pid=(\d+)", server.log)[1]))


def probes(server):
    return [server.http.get(path).status_code for path in ("/ready", "/live")]


def told(http):
    ready, live = http.get("/ready"), http.get("/live")
    return ready.status_code, ready.json()["status"], live.status_code, live.json()["status"]


def suspended(why):
    return 503, why, 200, "live"


def order(server, path, **body):
    server.http.post(path, json=body).raise_for_status()


@contextmanager
def blocking(server, path):
    """Within this, a worker call blocks the engine's loop."""
    gate = server.folder / "gate"
    body = {"update_info": {"gate": str(gate)}, "method": "hold", "args": [str(gate)]}
    with ThreadPoolExecutor() as pool:
        call = pool.submit(order, server, path, **body)
        try:
            eventually(lambda: gate.exists() or (call.done() and pytest.fail(str(call.exception()))))
            yield
        finally:
            gate.unlink(missing_ok=True)
        call.result()


def told_past_stuck_time(*clients):
    """All that the probes say, in order, for long enough that silence would have failed them."""
    found, end = [], time.monotonic() + STUCK_TIME * 1.5
    while time.monotonic() < end:
        found += [told(http) for http in clients]
        time.sleep(0.1)
    return found


def fails_every_stream(server, headers=None):
    streams = [Running(server, api, stream=True, headers=headers) for api in PATHS]
    for running in streams:
        server.given(running.script)
    engine_of(server).kill()
    return all(running.answer.result().error for running in streams) and server.process.wait(60) != 0


def test_a_shipped_template_is_used_by_its_name(doomed):
    assert tokenizer().decode(prompt_for(doomed, [user("Q")], "chat", "</s>")).endswith("USER: Q ASSISTANT:")


def test_every_api_gives_the_engine_one_bos(doomed, api):
    fields = {"prompt": "Q"} if api == "completions" else {}
    assert prompt_for(doomed, [user("Q")], api, **fields).count(tokenizer().bos_token_id) == 1


def test_a_long_prefill_is_not_a_stuck_engine(doomed):
    answer = ask_later(doomed, "completions", say(step_ms=250), prompt="word " * 7000, max_tokens=1)
    while not answer.done():
        assert probes(doomed) == [200, 200]
        time.sleep(0.2)
    assert answer.result().tokens == 1


def test_a_closed_thought_has_one_span_and_is_logged_by_the_callers_id(doomed, trace):
    script = looping(ids(" Wait, let me check that again."), ids("It is"), step_ms=10, then_step_ms=20)
    fields = {"loop_in_reasoning": "close", "max_tokens": ENDLESS}
    answer = ask_later(doomed, "chat", script, headers=trace.headers | {"X-Request-Id": "closed"}, **fields)
    eventually(lambda: len(doomed.events(script, "start")) == 2)
    order(doomed, "/v1/requests/closed/cancel")
    (span,) = trace.spans(doomed)
    assert (span["turnstile.cause"], span["turnstile.loop_closed"]) == ("cancelled", True)
    assert span["gen_ai.usage.completion_tokens"] == answer.result().tokens
    assert re.search("Closed a looping thought .* x_request_id='closed'", doomed.log)


@pytest.mark.parametrize(
    "steps",
    [
        *([(f"/pause?mode={mode}", "paused"), ("/resume", None)] for mode in ("abort", "wait", "keep")),
        *([(f"/sleep?level={level}", "sleeping"), ("/wake_up", None)] for level in (0, 1, 2)),
        [("/sleep", "sleeping"), ("/wake_up?tags=weights", "sleeping"), ("/wake_up?tags=kv_cache", None)],
        [("/pause", "paused"), ("/sleep", "sleeping"), ("/resume", "sleeping"), ("/wake_up", None)],
        [("/sleep?level=0", "sleeping"), ("/resume", None), ("/pause", "paused"), ("/wake_up", None)],
        [("/scaling/on", "scaling"), ("/scaling/off", None)],
    ],
    ids=lambda steps: " ".join(path for path, _ in steps),
)
def test_the_probes_follow_admin_calls_at_once(doomed, steps):
    for path, why in steps:
        order(doomed, path)
        assert told(doomed.http) == (suspended(why) if why else SERVING)
    assert ask(doomed, "completions", say(), max_tokens=2).tokens == 2


def test_an_order_that_the_engine_refuses_changes_nothing(doomed):
    # It needs a pause first. uvicorn closes the connection after a 500, so this has one of its own.
    assert httpx.post(f"{doomed.url}/release_kv_cache_memory").status_code == 500
    assert told(doomed.http) == SERVING
    order(doomed, "/pause")
    assert told(doomed.http) == suspended("paused")
    order(doomed, "/resume")


def test_scaling_still_turns_every_other_request_away(doomed):
    order(doomed, "/scaling/on")
    status = doomed.http.get("/v1/models").status_code
    order(doomed, "/scaling/off")
    assert status == 503


def test_a_long_weight_update_with_requests_held_is_alive_and_not_ready(doomed):
    held = Running(doomed, max_tokens=40)
    held.entry()
    order(doomed, "/pause?mode=keep")
    with blocking(doomed, "/update_weights"):
        assert set(told_past_stuck_time(doomed.http)) == {suspended("paused")}
    assert told(doomed.http) == suspended("paused")
    order(doomed, "/resume")
    assert told(doomed.http) == SERVING
    assert held.answer.result().tokens == 40


def test_an_engine_that_freezes_while_paused_is_stuck_whatever_it_is_then_told(doomed):
    order(doomed, "/pause")
    engine_of(doomed).send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(order, doomed, "/collective_rpc", method="check_health")
        try:
            eventually(lambda: told(doomed.http) == STUCK)
        finally:
            engine_of(doomed).send_signal(signal.SIGCONT)
        call.result()
    eventually(lambda: told(doomed.http) == suspended("paused"))
    order(doomed, "/resume")


def test_a_frozen_engine_fails_the_probes_until_it_moves(doomed):
    running = Running(doomed)
    running.entry()
    engine_of(doomed).send_signal(signal.SIGSTOP)
    eventually(lambda: probes(doomed) == [503, 503])
    assert running.cancel().stop == "cancelled"
    engine_of(doomed).send_signal(signal.SIGCONT)
    eventually(lambda: probes(doomed) == [200, 200])


def test_when_the_engine_dies_every_stream_gets_an_error_and_the_status_is_not_0(doomed, trace):
    assert fails_every_stream(doomed, trace.headers)
    assert [span["turnstile.cause"] for span in trace.spans(doomed)] == ["error"] * len(PATHS)


@contextmanager
def both_processes(server, running):
    """A connection to the process that has `running`, and one to the other."""
    found = {}

    def connect():
        http = httpx.Client(base_url=server.url, headers=server.http.headers)
        if found.setdefault(running.name in http.get("/v1/requests").text, http) is not http:
            http.close()
        return len(found) == 2

    eventually(connect)
    with closing(found[True]), closing(found[False]):
        yield found.values()


def test_every_api_process_knows_of_an_order_that_one_of_them_got(several):
    running = Running(several)
    several.given(running.script)
    with both_processes(several, running) as clients:
        for path, why in [("/sleep?level=0&mode=keep", suspended("sleeping")), ("/wake_up", SERVING)]:
            order(several, path)
            assert [told(http) for http in clients] == [why] * 2
        with blocking(several, "/collective_rpc"):  # With no pause before it.
            found = told_past_stuck_time(*clients)
        assert set(found) <= {SERVING, suspended("paused")}
        assert found[-2:] == [suspended("paused")] * 2
        eventually(lambda: [told(http) for http in clients] == [SERVING] * 2)
    assert running.cancel().stop == "cancelled"


def test_the_same_holds_with_several_api_processes(several):
    assert fails_every_stream(several)
