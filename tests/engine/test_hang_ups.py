"""`on_disconnect: "keep"`: a turn whose client hangs up is stored as far as it got."""

from uuid import uuid4

import pytest

from tests.support.apis import PATHS, ask, ended, post, request_body, user
from tests.support.checkpoint import tokenizer
from tests.support.live import ENDLESS, engine_full, hanging_up
from tests.support.processes import eventually
from tests.support.prompts import END, prompt_for
from tests.support.script import say
from tests.support.sockets import raw_request

KEEP = {"on_disconnect": "keep"}
storing = pytest.mark.parametrize("api", ["chat", "responses"])


@pytest.fixture
def client(server):
    return server.openai()


@pytest.fixture
def conversation(client):
    return client.conversations.create().id


def items(client, conversation):
    listed = client.conversations.items.list(conversation, order="asc")
    return [("".join(part.text for part in item.content), item.status) for item in listed]


@storing
def test_the_next_turn_sees_the_kept_one_and_the_engine_is_freed(server, conversation, api, stream):
    before, script = server.metric("turnstile_aborts_total", cause="disconnect"), say("Good", step_ms=20)
    with hanging_up(server, api, script, stream=stream, conversation=conversation, **KEEP):
        pass
    prompt = tokenizer().decode(prompt_for(server, [user("Go on")], api, conversation=conversation))
    assert f"Hello{END}\n<|im_start|>assistant\nGood" in prompt
    assert server.emitted(script) < 100
    assert server.metric("turnstile_aborts_total", cause="disconnect") == before + 1


@storing
def test_a_hang_up_before_the_first_token_keeps_the_question(server, client, conversation, api, stream):
    script = say()
    with engine_full(server):
        with hanging_up(server, api, script, tokens=0, stream=stream, conversation=conversation, **KEEP):
            pass
        assert items(client, conversation) == [("Hello", "completed"), ("", "incomplete")]
    assert not server.events(script, "start")


@storing
@pytest.mark.parametrize("keyed", [False, True], ids=["plain", "keyed"])
def test_a_hang_up_right_behind_the_request_keeps_the_question(
    server, client, conversation, api, stream, keyed
):
    body = request_body(
        api, say(step_ms=20), stream=stream, max_tokens=ENDLESS, conversation=conversation, **KEEP
    )
    with raw_request(server, PATHS[api], body, headers={"Idempotency-Key": uuid4().hex} if keyed else {}):
        pass
    question, (_, status) = eventually(lambda: items(client, conversation))
    assert (question, status) == (("Hello", "completed"), "incomplete")


def test_a_kept_response_can_be_retrieved_and_followed_at_once(server, client, stream):
    with hanging_up(server, "responses", say("Good", step_ms=20), stream=stream, **KEEP) as response_id:
        pass
    prompt = prompt_for(server, [user("Go on")], "responses", previous_response_id=response_id)
    kept = client.responses.retrieve(response_id)
    assert (kept.status, kept.stop_reason, kept.output_text[:4]) == ("incomplete", "disconnect", "Good")
    assert kept.output_text in tokenizer().decode(prompt)


@storing
def test_a_repeat_gets_the_kept_reply_and_stores_nothing_more(server, client, conversation, api, stream):
    script, key = say("Good", step_ms=20), {"Idempotency-Key": uuid4().hex}
    fields = {"stream": stream, "conversation": conversation, "headers": key, **KEEP}
    with hanging_up(server, api, script, **fields):
        pass
    repeat = ask(server, api, script, max_tokens=ENDLESS, **fields)
    assert (repeat.finish, repeat.stop) == ended(api, "disconnect")
    assert items(client, conversation) == [("Hello", "completed"), (repeat.text, "incomplete")]
    assert len(server.events(script, "start")) == 1


def test_a_reader_that_is_dropped_has_its_turn_kept(server, client, conversation):
    script = say("Good", step_ms=3)
    body = request_body(
        "responses", script, stream=True, max_tokens=ENDLESS, conversation=conversation, **KEEP
    )
    with raw_request(server, PATHS["responses"], body, receive_buffer=1024):
        _, (text, status) = eventually(lambda: items(client, conversation))
    assert (text[:4], status) == ("Good", "incomplete")


def test_a_background_stream_goes_on_after_a_hang_up(server, client):
    script = say("Good", step_ms=20)
    with hanging_up(server, "responses", script, stream=True, background=True, **KEEP) as response_id:
        pass
    assert client.responses.cancel(response_id).stop_reason == "cancelled"


def test_a_request_that_stores_nothing_cannot_ask_to_be_kept(server, api):
    refused = post(server, api, say(), store=False, **KEEP)
    assert (refused.status_code, "`on_disconnect`" in refused.text) == (400, True)
    assert ask(server, api, say("A", "<|endoftext|>"), on_disconnect="discard").text == "A"
