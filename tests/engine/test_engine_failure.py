"""An engine that is slow, then frozen, then dead. It runs a shipped template, by name."""

import re
import signal
import time

import psutil
import pytest

from tests.support.apis import PATHS, ask_later, user
from tests.support.checkpoint import tokenizer, write_checkpoint
from tests.support.live import Running
from tests.support.processes import eventually
from tests.support.prompts import prompt_for
from tests.support.script import say
from tests.support.server import FORKED, SCRIPTED, Server

FLAGS = ["--chat-template", "vicuna", "--max-num-batched-tokens", "256"]


@pytest.fixture(scope="module")
def doomed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doomed")
    model = write_checkpoint(folder / "checkpoint", adds_bos=True)
    with Server(folder, *SCRIPTED, *FLAGS, model=model, TURNSTILE_STUCK_TIME="3s", **FORKED) as started:
        yield started


def engine_of(server):
    return psutil.Process(int(re.search(r"EngineCore\w* pid=(\d+)", server.log)[1]))


def probes(server):
    return [server.http.get(path).status_code for path in ("/ready", "/live")]


def fails_every_stream(server):
    streams = [Running(server, api, stream=True) for api in PATHS]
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


def test_a_frozen_engine_fails_the_probes_until_it_moves(doomed):
    running = Running(doomed)
    running.entry()
    engine_of(doomed).send_signal(signal.SIGSTOP)
    eventually(lambda: probes(doomed) == [503, 503])
    assert running.cancel().stop == "cancelled"
    engine_of(doomed).send_signal(signal.SIGCONT)
    eventually(lambda: probes(doomed) == [200, 200])


def test_when_the_engine_dies_every_stream_gets_an_error_and_the_status_is_not_0(doomed):
    assert fails_every_stream(doomed)


def test_the_same_holds_with_several_api_processes(tmp_path):
    with Server(tmp_path, "--api-server-count", "2") as server:
        eventually(lambda: server.log.count("Application startup complete") == 2, 300)
        assert fails_every_stream(server)
