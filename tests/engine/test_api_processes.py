"""Two API processes on one SQLite file, and two engines with a LoRA adapter. The last test ends them."""

import signal
from contextlib import ExitStack, contextmanager
from copy import copy

import httpx
import pytest

from tests.support.apis import ask_later, assistant, post, user
from tests.support.checkpoint import prompt_ids, write_adapter
from tests.support.live import ENDLESS, Running, live
from tests.support.processes import eventually
from tests.support.prompts import END, SAMPLED, next_turn, prompt_for
from tests.support.script import ids, say
from tests.support.server import FORKED, Server


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    flags = [
        *("--api-server-count", "2", "--data-parallel-size", "2"),
        *("--enable-lora", "--lora-modules", f"adapter={write_adapter(folder / 'adapter')}"),
    ]
    # On a CPU, vLLM would want a NUMA node for each engine.
    with Server(folder, *flags, **FORKED, VLLM_CPU_SIM_MULTI_NUMA=1, TURNSTILE_DRAIN_TIME="2s") as server:
        eventually(lambda: server.log.count("Application startup complete") == 2, 300)
        yield server


@contextmanager
def other_process(server, running):
    """The server, through one connection that landed on the process that does not have `running`."""
    with ExitStack() as connections:
        for _ in range(20):
            view = copy(server)
            view.http = connections.enter_context(
                httpx.Client(base_url=server.url, headers=server.http.headers)
            )
            if not live(view, running.name):
                yield view
                return
    pytest.fail("every connection landed on the same process")


def test_a_lock_a_cancel_and_the_next_turn_work_in_the_other_process(pair):
    conversation = pair.openai().conversations.create().id
    running = Running(pair, conversation=conversation, stream=True)
    pair.given(running.script)
    with other_process(pair, running) as other:
        assert post(other, "chat", say(), conversation=conversation).status_code == 409
        answer = running.cancel(other)
        assert answer.stop == "cancelled"
        given = prompt_for(other, [user("R")], conversation=conversation)
    assert given == prompt_ids([user("Hello"), assistant(answer.text), user("R")])


def test_metrics_add_up_across_processes(pair):
    before = pair.metric("turnstile_endings_total", cause="end_of_turn")
    for answer in [ask_later(pair, "chat", say("A", END, step_ms=100)) for _ in range(8)]:
        answer.result()
    assert pair.metric("turnstile_endings_total", cause="end_of_turn") == before + 8


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_cancel_reaches_the_engine_that_has_the_request(pair, rank):
    running = Running(pair, headers={"X-data-parallel-rank": rank})
    pair.given(running.script)
    assert running.cancel().stop == "cancelled"
    assert pair.emitted(running.script) < ENDLESS


def test_an_adapter_gets_its_own_sampled_ids_and_not_the_base_models(pair):
    talk = [user("Q"), assistant("hello"), user("R")]
    first = prompt_for(pair, talk[:1], "chat", "hel", "lo", END, model="adapter", history=SAMPLED)
    assert prompt_for(pair, talk, model="adapter", history=SAMPLED) == first + ids("hel", "lo") + next_turn(
        "R"
    )
    assert prompt_for(pair, talk, history=SAMPLED) == prompt_ids(talk)


def test_both_processes_drain(pair):
    requests = [Running(pair, stream=True) for _ in range(4)]
    for running in requests:
        pair.given(running.script)
    pair.process.send_signal(signal.SIGTERM)
    assert [running.answer.result().stop for running in requests] == ["shutdown"] * 4
    assert pair.process.wait(60) == 0
