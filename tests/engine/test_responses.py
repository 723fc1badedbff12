"""Stored responses, through the official SDK with strict validation."""

import json

import openai
import pytest

from tests.support.apis import PATHS, assistant, post, request_body, user
from tests.support.checkpoint import prompt_ids, tokenizer
from tests.support.inside import POISON
from tests.support.live import ENDLESS, Running
from tests.support.processes import eventually
from tests.support.prompts import END, SAMPLED, next_turn, prompt_for
from tests.support.script import ids, say
from tests.support.server import NAME, OTHER_KEY
from tests.support.sockets import raw_request


@pytest.fixture
def client(server):
    return server.openai()


def respond(client, text, script=None, extra=None, **fields):
    extra_body = {"vllm_xargs": script or say("A", END), **(extra or {})}
    response = client.responses.create(model=NAME, input=text, extra_body=extra_body, **fields)
    return list(response)[-1].response if fields.get("stream") else response


def finished(client, response):
    return eventually(
        lambda: (found := client.responses.retrieve(response.id)).status != "in_progress" and found
    )


def test_a_response_is_stored_read_and_deleted(client, stream):
    response = respond(client, "Q", stream=stream, metadata={"a": "b"})
    assert (response.store, client.responses.retrieve(response.id)) == (True, response)
    assert [item.content[0].text for item in client.responses.input_items.list(response.id)] == ["Q"]
    client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)


def test_a_response_that_is_not_stored_cannot_be_found(client):
    response = respond(client, "Q", store=False)
    with pytest.raises(openai.NotFoundError):
        respond(client, "R", previous_response_id=response.id)


def test_a_chain_branches_and_leaves_instructions_behind(server, client, stream):
    root = respond(client, "Q", stream=stream, instructions="Only for this turn.")
    left, right = (respond(client, text, stream=stream, previous_response_id=root.id) for text in "LR")
    assert left.previous_response_id == root.id
    for branch, text in ((left, "L"), (right, "R")):
        expected = [user("Q"), assistant("A"), user(text), assistant("A"), user("S")]
        assert prompt_for(server, [user("S")], "responses", previous_response_id=branch.id) == prompt_ids(
            expected
        )


def test_a_long_chain_goes_on_without_a_deleted_response(server, client):
    chain = [respond(client, "0").id]
    for turn in range(1, 40):
        chain.append(respond(client, str(turn), previous_response_id=chain[-1]).id)
    client.responses.delete(chain[7])
    expected = [message for turn in range(40) if turn != 7 for message in (user(str(turn)), assistant("A"))]
    given = prompt_for(server, [user("R")], "responses", previous_response_id=chain[-1])
    assert given == prompt_ids([*expected, user("R")])


def test_a_chain_can_leave_a_conversation_and_is_deleted_with_it(server, client):
    conversation = client.conversations.create(items=[user("P")]).id
    first = respond(client, "Q", conversation=conversation)
    respond(client, "later", conversation=conversation)
    assert first.conversation.id == conversation
    given = prompt_for(server, [user("R")], "responses", previous_response_id=first.id)
    assert given == prompt_ids([user("P"), user("Q"), assistant("A"), user("R")])
    client.conversations.delete(conversation)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_a_chain_is_append_only_under_sampled(server, client):
    expected, previous = prompt_ids([user("R")]), None
    for _ in range(3):
        script = say("hel", "lo", END)
        previous = respond(client, "R", script, {"history": SAMPLED}, previous_response_id=previous).id
        assert server.given(script)["prompt"] == expected
        expected += ids("hel", "lo") + next_turn("R")


def test_reasoning_function_calls_and_their_outputs_survive_chaining(tuned, stream):
    client, call = tuned.openai(), json.dumps({"name": "look", "arguments": {"word": "owl"}})
    tools = [{"type": "function", "name": "look", "parameters": {"type": "object"}, "strict": False}]
    extra = {"history": {"tokens": "canonical"}, "chat_template_kwargs": {"show_reasoning": True}}
    script = say("hmm", "</think>", "<tool_call>", call, "</tool_call>", END)
    first = respond(client, "Q", script, extra, tools=tools, stream=stream)
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "a bird"}]
    second = respond(client, result, say("so", "</think>", "A", END), extra, previous_response_id=first.id)
    given = prompt_for(tuned, [user("R")], "responses", previous_response_id=second.id, **extra)
    assert (
        f"<think>hmm</think><tool_call>{call}</tool_call>{END}\n<|im_start|>tool\na bird{END}\n"
        f"<|im_start|>assistant\n<think>so</think>A{END}"
    ) in tokenizer().decode(given)


def test_a_cancelled_response_keeps_its_text_and_can_be_chained_from(server, client, stream):
    running = Running(server, "responses", stream=stream)
    cancelled = client.responses.cancel(running.entry(tokens=2)["id"])
    assert client.responses.retrieve(cancelled.id) == cancelled
    assert (cancelled.status, cancelled.usage.output_tokens) == ("cancelled", running.answer.result().tokens)
    given = prompt_for(server, [user("R")], "responses", previous_response_id=cancelled.id)
    assert given == prompt_ids([user("Hello"), assistant(cancelled.output_text), user("R")])


def test_a_background_response_is_polled_to_its_end(client):
    started = respond(client, "Q", say("A", "B", END, step_ms=100), background=True)
    assert (started.status, started.background) == ("in_progress", True)
    response = finished(client, started)
    assert (response.status, response.output_text) == ("completed", "AB")
    assert client.responses.cancel(started.id) == response


def test_a_background_response_is_cancelled(server, client):
    script = say("A", step_ms=20)
    started = respond(client, "Q", script, background=True, max_output_tokens=ENDLESS)
    server.given(script)
    assert post(server, "responses", say(), previous_response_id=started.id).status_code == 400
    assert (
        client.responses.cancel(started.id).status
        == client.responses.retrieve(started.id).status
        == "cancelled"
    )
    assert server.emitted(script) < ENDLESS


def test_a_background_stream_outlives_its_client(server, client):
    script = say(*"ABCDE", END, step_ms=100)
    body = request_body("responses", script, stream=True, background=True, request_id=f"resp_{script['tag']}")
    with raw_request(server, PATHS["responses"], body):
        server.given(script)
    assert finished(client, client.responses.retrieve(body["request_id"])).output_text == "ABCDE"
    assert respond(client, "Q", stream=True, background=True).output_text == "A"


def test_a_background_response_that_fails_says_so(client):
    assert finished(client, respond(client, "Q", say(POISON), background=True)).status == "failed"


def test_another_owner_can_neither_reach_nor_overwrite_a_response(server, client):
    ours = respond(client, "Q")
    other = server.openai(OTHER_KEY)
    for attempt in (
        other.responses.retrieve,
        other.responses.delete,
        other.responses.cancel,
        other.responses.input_items.list,
        lambda response_id: respond(other, "R", previous_response_id=response_id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(ours.id)
    assert respond(other, "R", say("B", END), {"request_id": ours.id}).id == ours.id
    assert client.responses.retrieve(ours.id) == ours


def test_a_conversation_keeps_the_items_of_a_deleted_response(server, client):
    conversation = client.conversations.create().id
    client.responses.delete(respond(client, "Q", conversation=conversation).id)
    given = prompt_for(server, [user("R")], "responses", conversation=conversation)
    assert given == prompt_ids([user("Q"), assistant("A"), user("R")])


@pytest.mark.parametrize("link", ["conversation", "previous_response_id"])
def test_after_a_deletion_sampled_falls_back_once(server, client, link):
    on = {link: client.conversations.create().id} if link == "conversation" else {}
    turns = []

    def fallback():
        fields = on or {link: turns[-1]["id"] if turns else None}
        turns.append(post(server, "responses", say("hel", "lo", END), history=SAMPLED, **fields).json())
        return turns[-1].get("history_fallback")

    assert [fallback() for _ in range(3)] == [None] * 3
    if on:
        client.conversations.items.delete(turns[1]["output"][0]["id"], conversation_id=on[link])
    else:
        client.responses.delete(turns[1]["id"])
    assert [fallback() for _ in range(2)] == ["no_note", None]


def test_deleting_an_item_deletes_the_response_that_holds_it_and_no_other(server, client):
    conversation = client.conversations.create().id
    responses = [respond(client, text, conversation=conversation) for text in "PQR"]
    client.conversations.items.delete(responses[1].output[0].id, conversation_id=conversation)
    assert [server.http.get(f"/v1/responses/{one.id}").status_code for one in responses] == [200, 404, 200]
