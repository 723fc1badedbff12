"""`Idempotency-Key`: a repeat gets the first one's result, and stores nothing more."""

from itertools import groupby
from uuid import uuid4

import openai
import pytest

from tests.support.apis import ask, ask_later, assistant, post, user
from tests.support.live import ENDLESS, Running, hanging_up
from tests.support.open_responses import assert_conforms
from tests.support.processes import eventually
from tests.support.prompts import END, SAMPLED, TOOLS
from tests.support.script import say
from tests.support.server import NAME, OTHER_KEY

CALL = '<tool_call>\n{"name": "look", "arguments": {"word": "owl"}}\n</tool_call>'


@pytest.fixture
def client(server):
    return server.openai()


@pytest.fixture
def conversation(client):
    return client.conversations.create().id


@pytest.fixture
def key():
    return {"Idempotency-Key": uuid4().hex}


def count(client, conversation):
    return len(client.conversations.items.list(conversation).data)


@pytest.mark.parametrize(
    ("api", "fields"), [("chat", {}), ("responses", {}), ("responses", {"store": False})], ids=str
)
def test_a_repeated_turn_is_neither_generated_nor_stored_again(
    server, client, conversation, key, stream, api, fields
):
    script = say("An", " owl", "#")
    fields = {"conversation": conversation, "stream": stream, "headers": key, "stop": "#", **fields}
    first, repeat = (ask(server, api, script, **fields) for _ in range(2))
    assert (first.text, first.stop) == ("An owl", "#")
    for name in ("id", "text", "finish", "stop", "tokens"):
        assert getattr(repeat, name) == getattr(first, name)
    assert stream or repeat.events == first.events
    assert (len(server.events(script, "start")), count(client, conversation)) == (1, 2)
    assert post(server, api, script, **fields).headers["Idempotent-Replayed"] == "true"


@pytest.mark.parametrize(
    ("api", "fields"), [("chat", {}), ("responses", {}), ("responses", {"background": True})], ids=str
)
def test_a_repeat_has_the_headers_of_the_first(server, conversation, key, stream, api, fields):
    script, messages = say("Hi", END), [user("Q"), assistant("Never said."), user("R")]
    fields = {"conversation": conversation, "truncation": "auto", "history": SAMPLED, **fields}
    first, repeat = (
        {name: value for name, value in sent.headers.items() if name.startswith("turnstile-")}
        for sent in (
            post(server, api, script, messages=messages, stream=stream, headers=key, **fields) for _ in "12"
        )
    )
    assert (len(first), repeat) == (3, first)


def test_the_sdks_stream_helpers_put_a_replayed_call_together(client, conversation, key):
    def twice(stream, final, **fields):
        results = []
        for _ in range(2):
            with stream(model=NAME, extra_headers=key, **fields) as events:
                results.append(getattr(events, final)())
        return results

    client = client.copy(_extra_kwargs={"_strict_response_validation": False})
    body = {"vllm_xargs": say("Well.", CALL, END), "conversation": conversation}
    first, repeat = twice(
        client.chat.completions.stream,
        "get_final_completion",
        messages=[user("Look.")],
        tools=TOOLS,
        logprobs=True,
        extra_body=body,
    )
    assert first.choices[0].message.tool_calls[0].function.arguments == '{"word": "owl"}'
    assert repeat.choices[0].message.tool_calls == first.choices[0].message.tool_calls
    assert repeat.choices[0].message.content == first.choices[0].message.content
    assert repeat.choices[0].logprobs.content == first.choices[0].logprobs.content

    key["Idempotency-Key"] += "+"
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    first, repeat = twice(
        client.responses.stream, "get_final_response", input="Look.", tools=tools, extra_body=body
    )
    assert [item.type for item in first.output] == ["message", "function_call"]
    assert repeat == first


def test_a_repeat_waits_for_the_first(server, client, conversation, key):
    first = Running(server, conversation=conversation, headers=key)
    first.entry()
    repeat = ask_later(server, "chat", first.script, conversation=conversation, headers=key, max_tokens=7000)
    first.entry(tokens=30)
    assert not repeat.done()
    assert first.cancel().text == repeat.result().text
    assert count(client, conversation) == 2


def test_a_repeated_background_request_gets_the_same_response_as_it_now_stands(server, client, key):
    def create():
        body = {"vllm_xargs": script}
        return client.responses.create(
            model=NAME, input="Hi", background=True, extra_headers=key, extra_body=body
        )

    script = say("Hello", END)
    first = create()
    eventually(lambda: client.responses.retrieve(first.id).status == "completed")
    assert create() == client.responses.retrieve(first.id)
    assert len(server.events(script, "start")) == 1


def test_a_conversation_and_its_items_are_created_once(client, key):
    first, repeat = (client.conversations.create(items=[user("A")], extra_headers=key) for _ in range(2))
    assert repeat == first
    key["Idempotency-Key"] += "+"
    added, again = (
        client.conversations.items.create(first.id, items=[user("B")], extra_headers=key) for _ in range(2)
    )
    assert (again.data, count(client, first.id)) == (added.data, 2)


def test_a_request_that_failed_leaves_its_key_free(server, conversation, key):
    fields = {"conversation": conversation, "headers": key}
    assert post(server, "chat", say(END), temperature=-1, **fields).status_code == 400
    assert ask(server, "chat", say("Hi", END), **fields).text == "Hi"


def test_a_key_is_for_one_request_of_one_owner(server, client, key):
    script = say("Hi", END)
    first = ask(server, "responses", script, headers=key)
    refused = post(server, "responses", script, headers=key, max_tokens=9)
    assert (refused.status_code, "different request" in refused.text) == (422, True)
    other = ask(server, "responses", script, headers=key | {"Authorization": f"Bearer {OTHER_KEY}"})
    assert other.id != first.id
    assert post(server, "responses", script, headers=key | {"Authorization": "Bearer no"}).status_code == 401
    assert post(server, "responses", script, headers={"Idempotency-Key": "k" * 256}).status_code == 400


def test_a_request_that_stores_nothing_is_served_each_time(server, key):
    assert [ask(server, "chat", say(text, END), headers=key).text for text in "AB"] == ["A", "B"]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_repeat_does_not_bring_back_what_was_deleted(server, client, conversation, key, api):
    script, fields = say("Secret", END), {"conversation": conversation, "headers": key}
    ask(server, api, script, **fields)
    reply = client.conversations.items.list(conversation).data[0]
    client.conversations.items.delete(reply.id, conversation_id=conversation)
    refused = post(server, api, script, **fields)
    assert (refused.status_code, count(client, conversation)) == (openai.NotFoundError.status_code, 1)


def test_a_repeat_does_not_get_a_later_response_that_took_its_id(server, key):
    script, name = say("First", END), uuid4().hex
    ask(server, "responses", script, request_id=name, headers=key)
    ask(server, "responses", say("Second", END), request_id=name)
    assert post(server, "responses", script, request_id=name, headers=key).status_code == 404


def test_a_replayed_response_has_the_events_of_the_first(tuned, key):
    script = say("<think>", "Hm.", "</think>", "Yes.", END)
    first, repeat = (ask(tuned, "responses", script, stream=True, headers=key) for _ in range(2))
    kinds = [[kind for kind, _ in groupby(event["type"] for event in one.events)] for one in (first, repeat)]
    assert (repeat.reasoning, kinds[1]) == ("Hm.", kinds[0])
    assert_conforms(*repeat.events)


def test_a_streamed_repeat_of_a_running_background_response_begins_at_once(client, key):
    def create():
        fields = {"input": "Hi", "background": True, "stream": True, "max_output_tokens": ENDLESS}
        return client.responses.create(model=NAME, extra_headers=key, extra_body=body, **fields)

    body = {"vllm_xargs": say("Hello", step_ms=20)}
    with create() as first:
        running = next(first).response.id
    with create() as repeat:
        assert next(repeat).response.id == running
        cancelled = client.responses.cancel(running)
        assert list(repeat)[-1].response == cancelled


def test_a_key_may_have_255_characters(server, key):
    script, longest = say(END), {"Idempotency-Key": key["Idempotency-Key"].ljust(255, "k")}
    assert len({ask(server, "responses", script, headers=longest).id for _ in range(2)}) == 1


def test_the_same_body_on_another_path_is_a_different_request(server, conversation, key):
    paths, body = ["/v1/conversations", f"/v1/conversations/{conversation}/items"], {"items": [user("A")]}
    assert [server.http.post(path, json=body, headers=key).status_code for path in paths] == [200, 422]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_request_that_lost_its_client_leaves_its_key_free(server, client, conversation, key, api):
    script, fields = say("Good", step_ms=20), {"conversation": conversation, "headers": key}
    with hanging_up(server, api, script, **fields):
        pass
    server.emitted(script)
    repeat = ask_later(server, api, script, max_tokens=ENDLESS, **fields)
    eventually(lambda: len(server.events(script, "start")) == 2)
    server.http.post(f"/v1/conversations/{conversation}/cancel").raise_for_status()
    assert (repeat.result().stop, count(client, conversation)) == ("cancelled", 2)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_replayed_stream_has_its_text_in_one_piece(server, conversation, key, api):
    script, fields = say("An", " owl", END, step_ms=20), {"conversation": conversation, "headers": key}
    _, repeat = (ask(server, api, script, stream=True, **fields) for _ in range(2))
    assert repeat.pieces == ["An owl"]


@pytest.mark.parametrize("deleted", ["the conversation", "an earlier item"])
@pytest.mark.parametrize("route", ["chat", "responses", "items"])
def test_a_repeat_is_not_found_once_what_it_followed_is_deleted(server, client, key, route, deleted):
    conversation = client.conversations.create(items=[user("Secret")]).id
    path, script = f"/v1/conversations/{conversation}", say("A", END)
    (earlier,) = client.conversations.items.list(conversation).data

    def send():
        if route == "items":
            return server.http.post(f"{path}/items", json={"items": [user("B")]}, headers=key)
        return post(server, route, script, conversation=conversation, headers=key)

    send().raise_for_status()
    server.http.delete(
        path if deleted == "the conversation" else f"{path}/items/{earlier.id}"
    ).raise_for_status()
    assert send().status_code == 404


@pytest.mark.parametrize("route", ["", "/{}/fork"], ids=["new", "fork"])
def test_a_conversation_that_was_deleted_is_not_made_again(server, client, conversation, key, route):
    path = "/v1/conversations" + route.format(conversation)
    made, repeat = (server.http.post(path, json={}, headers=key) for _ in range(2))
    assert (repeat.json(), repeat.headers["Idempotent-Replayed"]) == (made.json(), "true")
    client.conversations.delete(made.json()["id"])
    assert server.http.post(path, json={}, headers=key).status_code == 404
