"""Anthropic's SDK, with every answer validated against its types."""

import anthropic
import pytest

from tests.support.apis import assistant, user
from tests.support.checkpoint import prompt_ids
from tests.support.script import ids, say
from tests.support.server import KEY, NAME


@pytest.fixture
def client(server):
    # vLLM looks for its key in `Authorization`, where the SDK puts `auth_token` but not `api_key`.
    options = {"auth_token": KEY, "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **options) as made:
        yield made


def request(script, messages=None, **fields):
    messages = messages or [user("Hello")]
    return {
        "model": NAME,
        "max_tokens": 2000,
        "messages": messages,
        "extra_body": {"vllm_xargs": script},
    } | fields


@pytest.mark.parametrize(
    ("words", "how", "fields", "ending"),
    [
        ("Hi<|im_end|> more", {}, {}, ("end_turn", None)),
        ("HiSTOP more", {}, {"stop_sequences": ["STOP"]}, ("stop_sequence", "STOP")),
        ("Hi more", {}, {"max_tokens": 1}, ("max_tokens", None)),
        ("Hi", {"cycle": 1}, {}, ("max_tokens", None)),
    ],
    ids=["end of turn", "stop", "budget", "loop"],
)
def test_every_ending_is_valid_whole_and_streamed(client, words, how, fields, ending):
    asked = request(say(words, **how), **fields)
    with client.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (client.messages.create(**asked), streamed):
        assert (message.stop_reason, message.stop_sequence) == ending
        assert set(message.content[0].text.split("Hi")) == {""}


def test_a_marker_in_a_resent_reply_is_neither_counted_nor_sent(client, server):
    clean, marked = ([user("One"), assistant(reply), user("Three")] for reply in ("Two", "Two<|endoftext|>"))
    script = say("Four<|im_end|>")
    client.messages.create(**request(script, marked))
    counts = {
        client.messages.count_tokens(model=NAME, messages=chat).input_tokens for chat in (clean, marked)
    }
    assert counts == {len(server.given(script)["prompt"])}


def test_a_refusal_arrives_in_anthropics_shape(client):
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**request(say("Hi"), stop_sequences=["x" * 2000]))
    assert refused.value.body["error"]["type"] == "invalid_request_error"
    assert "stop_sequences" in refused.value.body["error"]["message"]


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("ending", "opening"),
    [
        ([assistant("It is")], "It is"),
        ([assistant([text("It"), text(" is")])], "It is"),
        ([assistant("It"), assistant(" is")], "It is"),
        ([assistant("")], ""),
        ([assistant([])], ""),
        ([assistant(" \n")], ""),
        ([assistant("It is\n")], "It is\n"),
        ([assistant([{"type": "thinking", "thinking": "Hm", "signature": ""}])], ""),
    ],
    ids=[
        "text",
        "blocks",
        "two messages",
        "empty",
        "no blocks",
        "white space",
        "ending in it",
        "only a thought",
    ],
)
def test_a_last_assistant_message_is_continued_whole_streamed_and_counted(client, server, ending, opening):
    messages, prompt = [user("Q"), *ending], prompt_ids([user("Q")]) + ids(opening)
    scripts = say(" four<|im_end|>"), say(" four<|im_end|>")
    with client.messages.stream(**request(scripts[0], messages)) as stream:
        replies = [stream.get_final_message(), client.messages.create(**request(scripts[1], messages))]
    assert [reply.content[0].text for reply in replies] == [" four"] * 2
    assert [server.given(script)["prompt"] for script in scripts] == [prompt] * 2
    assert client.messages.count_tokens(model=NAME, messages=messages).input_tokens == len(prompt)


def test_a_prefill_is_refused_together_with_a_schema_for_the_whole_reply(client):
    config = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format"):
        client.messages.create(**request(say("}"), [user("Q"), assistant("{")], output_config=config))
