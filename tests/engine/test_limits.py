"""Bodies that are too much, and bodies as people really send them."""

import asyncio
import json
import re

import anthropic
import openai
import pytest

from tests.support.apis import PATHS, ask, post, request_body, user
from tests.support.checkpoint import prompt_ids
from tests.support.script import say
from tests.support.server import KEY
from tests.support.sockets import raw_request, read_response

CHAT = PATHS["chat"]
NESTED = {"name": "f", "arguments": json.dumps([[]] * 300_000)}
JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize("path", [*PATHS.values(), "/tokenize", "/invocations", "/v1/conversations"])
def test_a_large_body_is_refused_before_it_is_sent(server, path):
    with raw_request(server, path, b"", headers={"Content-Length": 2**25 + 1}) as connection:
        status, body = read_response(connection)
        assert (status, connection.recv(1)) == (413, b"")
    assert "33554432 bytes" in body


def test_a_large_body_of_no_stated_length_is_refused_when_it_passes_the_limit(server):
    chunk = b"2000001\r\n" + b" " * (2**25 + 1)
    with raw_request(server, CHAT, chunk, headers={"Transfer-Encoding": "chunked"}) as connection:
        assert read_response(connection)[0] == 413


@pytest.mark.parametrize("sdk", [openai.AsyncOpenAI, anthropic.AsyncAnthropic, openai.OpenAI])
def test_an_sdk_that_sends_all_of_a_large_body_gets_the_413(server, sdk):
    client = sdk(base_url=server.url, api_key=KEY, default_headers=server.http.headers, max_retries=0)
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match="33554432 bytes") as raised:
        asyncio.run(client.post(CHAT, cast_to=object, body={"messages": [user("a" * 2**26)]}))
    assert raised.value.status_code == 413


def test_a_body_that_never_arrives_is_given_up_on(server):
    with raw_request(server, CHAT, b"{", headers={"Content-Length": 100}) as connection:
        status, body = read_response(connection)
    assert (status, "within 5 s" in body) == (408, True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [user("a")] * 32769}, "has 32769 entries"),
        ({"metadata": json.loads("[" * 65 + "]" * 65)}, "levels of nesting"),
        ({"metadata": [[]] * 500_001}, "objects and arrays"),
        ({"metadata": [0] * 5_000_002}, "values"),
        (dict.fromkeys(map(str, range(1025)), 0), "fields, and this server's limit is 1024"),
        ({"messages": [user([{"type": "text", "text": "a"}] * 65537)]}, "parts and tool calls"),
        ({"tools": [1] * 8193}, "`tools` has 8193 entries"),
        ({"allowed_token_ids": [None] * 524_289}, "`allowed_token_ids` has 524289 entries"),
        ({"messages": [user([{"type": "tool_result", "content": ["a"] * 65537}])]}, "inside its parts"),
        ({"messages": [{"tool_calls": [{"function": NESTED}] * 2}]}, "arrays in tool calls"),
        ({"messages": [{"type": "function_call", **NESTED}] * 2}, "arrays in tool calls"),
        (
            {"messages": [{"type": "function_call", "arguments": "[0" + ",0" * 5_000_001}]},
            "values in tool calls",
        ),
        ({"tools": [{"type": "namespace", "tools": [{}] * 8193}]}, "8193 tools in namespaces"),
        ({"bad_words": ["word " * 7000]}, "`bad_words` has 35000 characters"),
        ({"n": 8193}, "limit of 8192"),
    ],
)
def test_a_body_past_a_limit_is_refused_and_told_which(server, chat_api, fields, cause):
    response = post(server, chat_api, say(), **fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_the_choices_of_all_prompts_count_together(server):
    response = post(server, "completions", say(), prompt=["a"] * 100, n=82)
    assert (response.status_code, "limit of 8192" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {"messages": [user("a")], "tools": [{}] * 8193}, "`tools` has 8193 entries"),
        ("/invocations", {"messages": [user("a")] * 32769}, "has 32769 entries"),
        ("/v1/responses/input_tokens", {"input": [user("a")] * 32769}, "has 32769 entries"),
        ("/v1/conversations", {"items": [user("a")] * 32769}, "has 32769 entries"),
        ("/detokenize", {"tokens": json.loads("[" * 65 + "]" * 65)}, "levels of nesting"),
        ("/detokenize", dict.fromkeys(map(str, range(1025)), 0), "limit is 1024"),
    ],
)
def test_a_route_that_generates_nothing_or_needs_no_key_has_limits_too(server, path, body, cause):
    response = server.http.post(path, json=body)
    assert (response.status_code, cause in response.text) == (400, True)


def test_an_audio_upload_is_left_to_vllm_however_large(server):
    length = {"Content-Length": 2**25 + 1}
    with raw_request(server, "/v1/audio/transcriptions", b"", headers=length) as connection:
        assert read_response(connection)[0] == 404  # This model transcribes nothing.


@pytest.mark.parametrize("path", [CHAT, PATHS["responses"], "/tokenize", "/invocations"])
@pytest.mark.parametrize(
    "messages",
    [[{"role": 1}] * 4096, [{"role": 1, "content": [{"type": "text"}, 1] * 4096}], [{"tools": [{}] * 8192}]],
    ids=["messages", "parts", "tools"],
)
def test_a_list_of_bad_entries_is_not_given_errors_by_the_ten_thousand(server, path, messages):
    response = server.http.post(path, json={"input" if path == PATHS["responses"] else "messages": messages})
    assert response.status_code == 400
    assert int(re.search(r"(\d+) validation error", response.text)[1]) < 8192


def test_many_prompts_each_get_their_own_reply(server):
    prompts = [f"{number}:" for number in range(400)]
    choices = post(server, "completions", say("A"), prompt=prompts, echo=True, max_tokens=1).json()["choices"]
    assert [choice["text"] for choice in choices] == [f"{prompt}A" for prompt in prompts]


def test_many_choices_are_all_answered(server):
    choices = post(server, "chat", say("A"), n=600, max_tokens=1).json()["choices"]
    assert [(choice["index"], choice["message"]["content"]) for choice in choices] == [
        (n, "A") for n in range(600)
    ]


def test_a_full_context_is_refused_with_the_true_count(server, stream):
    messages = [user("word " * 20_000)]
    for api in ("chat", "responses"):
        response = post(server, api, say(), messages=messages, stream=stream)
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
        assert f"has {len(prompt_ids(messages))} tokens" in error["message"]


@pytest.mark.parametrize("words", [100_000, 4_000_000])
def test_text_that_plainly_cannot_fit_is_not_tokenized_to_its_end(server, api, words):
    text = "word " * words
    response = post(
        server, api, say(), **{"prompt": text} if api == "completions" else {"messages": [user(text)]}
    )
    assert (response.status_code, "at least" in response.json()["error"]["message"]) == (400, True)


def test_vllms_own_truncation_still_works(server):
    script = say()
    ask(server, "completions", script, prompt="word " * 100_000, truncate_prompt_tokens=10)
    assert len(server.given(script)["prompt"]) == 10


@pytest.mark.parametrize(
    ("encoding", "label"),
    [("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("utf-8", "ISO-8859-1"), ("latin-1", "ISO-8859-1")],
)
def test_a_body_is_read_in_its_own_encoding(server, encoding, label):
    body = json.dumps(request_body("chat", say("café", "!"), stop="é"), ensure_ascii=False).encode(encoding)
    response = server.http.post(
        CHAT, content=body, headers={"Content-Type": f"application/json; charset={label}"}
    )
    assert response.json()["choices"][0]["message"]["content"] == "caf"


def test_null_is_the_same_as_leaving_a_field_out(server, api):
    names = [
        "stop",
        "history",
        "conversation",
        "max_time",
        "loop_guard",
        "truncation",
        "min_tokens",
        "ignore_eos",
    ]
    assert ask(server, api, say("A", "<|endoftext|>"), **dict.fromkeys(names)).text == "A"


@pytest.mark.parametrize("body", [b"{", b"[]", b"null", b'{"stop": "\\ud800"}', b"\xff\xfe\xff", b""])
def test_a_body_that_is_no_request_is_a_400(server, api, body):
    assert server.http.post(PATHS[api], content=body, headers=JSON).status_code == 400


def test_our_fields_and_routes_are_in_the_openapi_document(server):
    document = server.http.get("/openapi.json").json()
    assert {"/ready", "/v1/requests", "/v1/conversations", "/v1/turnstile/profile"} <= document[
        "paths"
    ].keys()
    for path in PATHS.values():
        reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"][
            "$ref"
        ]
        fields = document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]
        assert {"stop_regex", "max_time", "loop_guard"} <= fields.keys()
