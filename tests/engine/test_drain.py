"""A server with no store and a checkpoint with no template. The last test ends it."""

import signal

import pytest

from tests.support import checkpoint
from tests.support.apis import PATHS, ask, ended, post
from tests.support.live import Running
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import SCRIPTED, Server

TEMPLATE = {"chat_template_kwargs": {"chat_template": checkpoint.TEMPLATE}}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    model = checkpoint.write_checkpoint(folder / "checkpoint", template=False)
    flags = [*SCRIPTED, "--trust-request-chat-template"]
    with Server(folder, *flags, model=model, TURNSTILE_STORE="none", TURNSTILE_DRAIN_TIME="8s") as started:
        yield started


def test_a_model_with_no_template_is_told_of_ours(bare, chat_api):
    names = "alpaca, baichuan2, chatml, vicuna"
    response = post(bare, chat_api, say())
    assert (response.status_code, names in response.text, names in bare.log) == (400, True, True)


def test_with_no_store_only_stateful_requests_are_refused(bare):
    for response in [
        post(bare, "chat", say(), conversation="conv_1"),
        post(bare, "chat", say(), history={"tokens": "sampled"}),
        post(bare, "responses", say(), previous_response_id="resp_1"),
        post(bare, "responses", say(), store=True),
        bare.http.post("/v1/conversations", json={}),
    ]:
        assert (response.status_code, "without" in response.text and "store" in response.text) == (400, True)
    assert ask(bare, "responses", say(), **TEMPLATE).events[0]["store"] is False
    assert not (bare.folder / "turnstile").exists()


def test_on_sigterm_live_requests_get_the_drain_time_and_the_rest_are_cut(bare):
    endless = {
        (api, stream): Running(bare, api, stream=stream, **TEMPLATE)
        for api in PATHS
        for stream in (False, True)
    }
    for running in endless.values():
        running.entry()
    short = Running(bare, "completions", stream=True, max_tokens=100)
    short.entry()
    bare.process.send_signal(signal.SIGTERM)

    eventually(lambda: bare.http.get("/ready").status_code == 503)
    refused = post(bare, "completions", say())
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert bare.http.get("/live").status_code == 200
    assert (short.answer.result().tokens, short.answer.result().stop) == (100, None)
    for (api, _), running in endless.items():
        answer = running.answer.result()
        assert (answer.finish, answer.stop) == ended(api, "shutdown")
        assert len(answer.text.split()) == answer.tokens
    assert bare.process.wait(60) == 0
