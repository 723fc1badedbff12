"""Two API processes on one SQLite file. The last test ends the server."""

import signal
from contextlib import ExitStack, contextmanager
from copy import copy

import httpx
import pytest

from tests.support.apis import ask_later, assistant, post, user
from tests.support.checkpoint import prompt_ids
from tests.support.live import Running, live
from tests.support.processes import eventually
from tests.support.prompts import END, prompt_for
from tests.support.script import say
from tests.support.server import Server


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("pair"), "--api-server-count", "2", TURNSTILE_DRAIN_TIME="2s")
    with server:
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


def test_both_processes_drain(pair):
    requests = [Running(pair, stream=True) for _ in range(4)]
    for running in requests:
        pair.given(running.script)
    pair.process.send_signal(signal.SIGTERM)
    assert [running.answer.result().stop for running in requests] == ["shutdown"] * 4
    assert pair.process.wait(60) == 0
