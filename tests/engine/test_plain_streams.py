"""With no parser, the fast paths for streams write what vLLM's own code does."""

import pytest

from tests.support.apis import post
from tests.support.inside import POISON
from tests.support.script import say
from tests.support.server import FORKED, Server
from tests.support.streams import AWKWARD, written_alike

FLAGS = ["--middleware", "tests.support.inside.Inside", "--sse-keep-alive-interval", "1"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    quick, slow = (
        Server(tmp_path_factory.mktemp("plain"), *FLAGS, **FORKED, TURNSTILE_SPEEDUPS=on)
        for on in (True, False)
    )
    with quick, slow:
        yield quick, slow


@pytest.fixture
def plain(servers):
    return servers[0]


@pytest.mark.parametrize(
    ("pieces", "fields"),
    [
        ([*AWKWARD, "<|im_end|>"], {}),
        (AWKWARD, {"max_tokens": 5, "stream_options": None}),
        (["#", "#", "a", "#", "!"], {"stop": "#!"}),
        (["a", "#", "#", "#"], {"stop": "###!", "max_tokens": 4}),
        (["<|im_end|>"], {}),
        (["a", "<|im_end|>"], {}),
        (["a", "b", POISON], {}),
    ],
    ids=["end of turn", "length", "stop", "held back", "empty", "one token", "error"],
)
def test_the_events_are_vllms_own_byte_for_byte(servers, chat_api, pieces, fields):
    assert written_alike(servers, chat_api, pieces, **fields)


@pytest.mark.parametrize(
    ("api", "fields", "taken"),
    [
        ("chat", {}, True),
        ("chat", {"history": {"stop_words": "keep"}}, True),
        ("chat", {"logprobs": True}, False),
        ("messages", {}, True),
        ("responses", {}, True),
        ("responses", {"include": ["message.output_text.logprobs"]}, False),
    ],
)
def test_only_a_plain_stream_takes_the_short_cut(servers, api, fields, taken):
    def takes_it(server):
        before = server.http.get("/short-cuts").json()
        post(server, api, say(step_ms=40), stream=True, max_tokens=12, **fields).raise_for_status()
        return server.http.get("/short-cuts").json() > before

    assert list(map(takes_it, servers)) == [taken, False]


def test_a_quiet_stream_is_kept_alive(plain, api):
    response = post(plain, api, say("A", "<|endoftext|>", step_ms=1600), stream=True)
    assert ": keep-alive\n\n" in response.text
    assert response.headers["X-Accel-Buffering"] == "no"
