"""Earlier output that a client sends back by reference, or encrypted."""

import json
from uuid import uuid4

import pytest

from tests.support.apis import ask, assistant, post, request_body, user
from tests.support.items import (
    SHOWN,
    calling,
    function,
    listed,
    new_conversation,
    prompt_text,
    reference,
    respond,
    result_of,
    without_ids,
)
from tests.support.prompts import END
from tests.support.script import say
from tests.support.server import OTHER_KEY

OTHER = {"Authorization": f"Bearer {OTHER_KEY}"}
OFFERED = {"tools": [function("look")], "history": {"tokens": "canonical"}, **SHOWN}
SEALED = {"include": ["reasoning.encrypted_content"], "store": False, **OFFERED}
STEP = "<think>A plan.</think>Looking." + calling(word="owl")


def output_of(server, stream, **fields):
    """As a client reads it: of a stream, from the events and not from the last response."""
    events = ask(server, "responses", say(STEP, END), stream=stream, max_tokens=200, **fields).events
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    return done if stream else events[0]["output"]


@pytest.mark.parametrize("holder", ["response", "conversation", "its caller's id"])
def test_references_give_the_prompt_of_the_items_themselves(tuned, stream, holder):
    fields = {
        "conversation": {"conversation": new_conversation(tuned), "store": False},
        "its caller's id": {"request_id": f"my_id/é {uuid4()}"},
    }.get(holder, {})
    output = output_of(tuned, stream, **OFFERED, **fields)
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]
    after = result_of(output[-1])
    in_full = prompt_text(tuned, [user("Hello"), *output, after], **OFFERED)
    assert "A plan." in in_full
    for refer in (reference, lambda item: {"id": item["id"]}):
        assert prompt_text(tuned, [user("Hello"), *map(refer, output), after], **OFFERED) == in_full


def test_an_id_is_the_same_in_every_event_and_no_longer_than_openais(tuned):
    conversation = new_conversation(tuned)
    script = say(STEP, END)
    events = ask(tuned, "responses", script, stream=True, conversation=conversation, **OFFERED).events
    told = {event.get("item_id") or event["item"]["id"] for event in events if "output_index" in event}
    assert told == {item["id"] for item in events[-1]["response"]["output"]}
    assert told == {item["id"] for item in listed(tuned, conversation)[1:]}
    assert max(map(len, told)) <= 64


def test_input_and_what_a_chat_stored_can_be_referred_to(server):
    response = respond(server, "Asked.", "Told.")
    (asked,) = server.http.get(f"/v1/responses/{response['id']}/input_items").json()["data"]
    conversation = new_conversation(server, user("Created."))
    server.http.post(f"/v1/conversations/{conversation}/items", json={"items": [assistant("Added.")]})
    ask(server, "chat", say("Chatted.", END), conversation=conversation)
    items = [asked, *response["output"], *listed(server, conversation)]
    assert prompt_text(server, list(map(reference, items))) == prompt_text(server, items)


def test_a_conversation_takes_references(server):
    output = respond(server, "Q", "Looking.", calling(), tools=[function("look")])["output"]
    created, added = new_conversation(server, *map(reference, output)), new_conversation(server)
    server.openai().conversations.items.create(added, items=list(map(reference, output)))
    expected = without_ids(listed(server, new_conversation(server, *output)))
    assert [item["type"] for item in expected] == ["message", "function_call"]
    assert without_ids(listed(server, created)) == without_ids(listed(server, added)) == expected


def test_only_its_owner_can_refer_to_an_item_and_only_while_it_is_stored(server):
    conversation = new_conversation(server, user("Secret."))
    response, unstored = respond(server, "Q", "Secret."), respond(server, "Q", "A", store=False)
    items = [*listed(server, conversation), *response["output"]]

    def refusals(item, headers=None):
        sent = [user("Q"), reference(item)]
        return [
            (refused.status_code, refused.json()["error"]["message"].split()[0])
            for refused in (
                post(server, "responses", say(), messages=sent, headers=headers),
                server.http.post("/v1/conversations", json={"items": sent}, headers=headers),
            )
        ]

    expected = [(404, "`input[1]`"), (404, "`items[1]`")]
    assert [refusals(item, OTHER) for item in items] == [expected] * 2
    server.openai().conversations.items.delete(items[0]["id"], conversation_id=conversation)
    server.openai().responses.delete(response["id"])
    assert [refusals(item) for item in (*items, *unstored["output"], {"id": ""})] == [expected] * 4


@pytest.mark.parametrize(("on_disconnect", "shown"), [("keep", True), ("discard", False)])
def test_a_chat_goes_on_after_referring_to_a_reply_that_it_hung_up_on(server, on_disconnect, shown):
    script, fields = say("Half", step_ms=20), {"on_disconnect": on_disconnect, "stream": True}
    with server.http.stream(
        "POST", "/v1/responses", json=request_body("responses", script, **fields)
    ) as sent:
        events = (json.loads(line[6:]) for line in sent.iter_lines() if line.startswith("data: "))
        deltas = (event for event in events if "delta" in event)
        items = [user("Q"), {"type": "item_reference", "id": next(deltas)["item_id"]}, user("R")]
    assert (prompt_text(server, items) != prompt_text(server, items[::2])) == shown
    assert post(server, "responses", say(), messages=items, headers=OTHER).status_code == 404


def test_references_cannot_take_a_request_past_the_limit_on_bodies(server):
    (item,) = listed(server, new_conversation(server, user("x" * 2**20)))
    error = post(server, "responses", say(), messages=[reference(item)] * 33).json()["error"]
    assert (error["code"], "refers to more than" in error["message"]) == (400, True)


def test_encrypted_reasoning_comes_back_into_the_prompt(tuned, stream):
    thought, *rest = output_of(tuned, stream, **SEALED)
    bare = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    edited = {**thought, "content": [{"type": "reasoning_text", "text": "Another."}]}

    def prompt(item):
        return prompt_text(tuned, [user("Hello"), item, *rest, result_of(rest[-1])], **SEALED)

    assert "A plan." in prompt(bare) == prompt(thought)
    assert prompt(edited) == prompt(thought).replace("A plan.", "Another.")
    assert listed(tuned, new_conversation(tuned, bare))[0]["content"] == thought["content"]


def test_it_is_given_when_asked_for_or_not_stored_and_opens_only_for_its_owner(tuned):
    for fields in ({"store": False}, {"include": SEALED["include"]}):
        assert output_of(tuned, False, **fields)[0]["encrypted_content"]
    assert "encrypted_content" not in output_of(tuned, False, **OFFERED)[0]
    sealed = output_of(tuned, False, **SEALED)[0]["encrypted_content"]
    for text, headers in ((sealed, OTHER), (sealed[:-8], None), ("é", None)):
        item = {"type": "reasoning", "summary": [], "encrypted_content": text}
        refused = post(tuned, "responses", say(), messages=[user("Q"), item], headers=headers)
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "invalid_encrypted_content")


def test_a_forks_item_is_looked_up_in_the_original_except_within_the_fork(server):
    original = new_conversation(server, user("Forked."))
    fork = server.http.post(f"/v1/conversations/{original}/fork").json()["id"]
    copy = [reference(*listed(server, fork))]
    assert "Forked." in prompt_text(server, copy)
    server.openai().conversations.delete(original)
    assert post(server, "responses", say(), messages=copy).status_code == 404
    assert prompt_text(server, [*copy, user("R")], conversation=fork).count("Forked.") == 1
