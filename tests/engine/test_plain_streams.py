"""The short cut for plain chat streams gives what vLLM's own code does."""

import re

import pytest

from tests.support.apis import post
from tests.support.inside import POISON
from tests.support.script import say
from tests.support.server import FORKED, Server

AWKWARD = ('a "quoted"} \\', "\n\t\x1f\x7f\u2028", "é🦜", "<|user|>", '"delta":{"content":')


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """With no tool or reasoning parser, which is when the short cut is taken."""
    flags = ["--middleware", "tests.support.inside.Inside", "--sse-keep-alive-interval", "1"]
    with Server(tmp_path_factory.mktemp("plain"), *flags, **FORKED) as started:
        yield started


def events(server, pieces, **fields):
    """Chunks merge if the server falls behind, so a stream in which that happened is asked for again."""
    for _ in range(5):
        stream = post(server, "chat", say(*pieces, step_ms=40), stream=True, **fields).text
        yield re.sub(r'chatcmpl-[\w-]+|"created":\d+', "", stream)


@pytest.mark.parametrize(
    ("pieces", "fields"),
    [
        ([*AWKWARD, "<|im_end|>"], {}),
        (AWKWARD, {"max_tokens": 5, "stream_options": None}),
        (["#", "#", "a", "#", "!"], {"stop": "#!"}),
        (["<|im_end|>"], {}),
        (["a", "b", POISON], {}),
    ],
    ids=["end of turn", "length", "stop", "empty", "error"],
)
def test_the_events_are_vllms_own_byte_for_byte(plain, pieces, fields):
    ours = events(plain, pieces, **fields)
    # A turn that is noted takes vLLM's own path.
    theirs = events(plain, pieces, history={"stop_words": "keep"}, **fields)
    assert any(one == other for one, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("fields", "taken"),
    [({}, True), ({"logprobs": True}, False), ({"history": {"stop_words": "keep"}}, False)],
)
def test_only_a_plain_stream_takes_the_short_cut(plain, fields, taken):
    before = plain.http.get("/short-cuts").json()
    post(plain, "chat", say(step_ms=40), stream=True, max_tokens=12, **fields)
    assert (plain.http.get("/short-cuts").json() > before) is taken


def test_a_quiet_stream_is_kept_alive(plain, api):
    response = post(plain, api, say("A", "<|endoftext|>", step_ms=1600), stream=True)
    assert ": keep-alive\n\n" in response.text
    assert response.headers["X-Accel-Buffering"] == "no"
