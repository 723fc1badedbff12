"""Two API processes on one SQLite file. The last test ends the server."""

import re
import signal

import pytest

from tests.support.apis import ask_later, assistant, post, user
from tests.support.checkpoint import prompt_ids
from tests.support.live import Running
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import Server

END = "<|im_end|>"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("pair"), "--api-server-count", "2", TURNSTILE_DRAIN_TIME="2s")
    with server:
        eventually(lambda: server.log.count("Application startup complete") == 2, 300)
        # Each request gets a new connection, which goes to the process that has the fewest.
        server.http.headers["Connection"] = "close"
        yield server


def processes_that_logged(server, text):
    return set(re.findall(rf"pid=(\d+).*{re.escape(text)}", server.log))


def test_a_lock_a_cancel_and_the_next_turn_work_in_either_process(pair):
    conversation, seen = pair.openai().conversations.create().id, []
    for _ in range(6):
        running = Running(pair, conversation=conversation, stream=True)
        assert pair.given(running.script)["prompt"] == prompt_ids([*seen, user("Hello")])
        assert post(pair, "chat", say(), conversation=conversation).status_code == 409
        answer = running.cancel()
        assert answer.stop == "cancelled"
        cancelled_by = processes_that_logged(pair, f"/v1/requests/{running.name}/cancel")
        seen += [user("Hello"), assistant(answer.text)]
        if cancelled_by - processes_that_logged(pair, f"Aborted request '{answer.id}'"):
            return
    pytest.fail("no cancel landed on the other process")


def test_metrics_add_up_across_processes(pair):
    before = pair.metric("turnstile_endings_total", cause="end_of_turn")
    for answer in [ask_later(pair, "chat", say("A", END, step_ms=100)) for _ in range(8)]:
        answer.result()
    assert {pair.metric("turnstile_endings_total", cause="end_of_turn") for _ in range(4)} == {before + 8}


def test_both_processes_drain(pair):
    requests = [Running(pair, stream=True) for _ in range(4)]
    for running in requests:
        pair.given(running.script)
    pair.process.send_signal(signal.SIGTERM)
    assert [running.answer.result().stop for running in requests] == ["shutdown"] * 4
    assert pair.process.wait(60) == 0
