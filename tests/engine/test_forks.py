"""Regenerating and editing: forks, and deleting the last reply."""

from uuid import uuid4

import pytest

from tests.support.apis import ask, post, user
from tests.support.items import (
    SHOWN,
    calling,
    function,
    listed,
    new_conversation,
    prompt_text,
    respond,
)
from tests.support.live import Running
from tests.support.prompts import END, prompt_for
from tests.support.script import say, spelled
from tests.support.server import OTHER_KEY


def fork(server, conversation, headers=None, **body):
    return server.http.post(f"/v1/conversations/{conversation}/fork", json=body, headers=headers)


@pytest.fixture
def talk(tuned):
    """Two turns with reasoning, in tokens that no tokenizer would choose, and the prompt of each."""
    conversation = tuned.openai().conversations.create(metadata={"topic": "owls"}).id
    reply = ("<think>", *spelled("Thinking."), "</think>", *spelled("Answer."), END)
    prompts = [
        prompt_for(tuned, [user(text)], "responses", *reply, conversation=conversation) for text in "QR"
    ]
    return conversation, listed(tuned, conversation), prompts


@pytest.mark.parametrize("before", [4, 5], ids=["its reasoning", "its text"])
def test_a_reply_is_regenerated_from_the_prompt_that_it_had(tuned, talk, before):
    conversation, items, prompts = talk
    forked = fork(tuned, conversation, before=items[before]["id"]).json()
    assert (forked["metadata"], listed(tuned, forked["id"])) == ({"topic": "owls"}, items[:4])
    script = say("<think>Again.</think>Other.", END)
    tuned.openai().responses.create(conversation=forked["id"], extra_body={"vllm_xargs": script})
    assert tuned.given(script)["prompt"] == prompts[1]
    assert listed(tuned, conversation) == items


def test_a_question_is_edited_in_a_fork_that_outlives_its_original(tuned, talk):
    conversation, items, prompts = talk
    forked = fork(tuned, conversation, before=items[3]["id"], metadata={}).json()
    tuned.openai().conversations.delete(conversation)
    assert (forked["metadata"], listed(tuned, forked["id"])) == ({}, items[:3])
    assert prompt_for(tuned, [user("R")], "responses", conversation=forked["id"]) == prompts[1]


def test_a_fork_has_all_the_items_or_none_and_deleting_it_spares_the_original(tuned, talk):
    conversation, items, _ = talk
    response = respond(tuned, "S", "<think></think>T", conversation=conversation)
    whole = tuned.http.post(f"/v1/conversations/{conversation}/fork").json()["id"]
    assert listed(tuned, whole) == listed(tuned, conversation)
    assert tuned.http.get("/v1/conversations?limit=1").json()["data"][0]["id"] == whole
    tuned.openai().conversations.delete(whole)
    assert tuned.openai().responses.retrieve(response["id"]).output_text == "T"
    assert listed(tuned, fork(tuned, conversation, before=items[0]["id"]).json()["id"]) == []


def test_a_reply_that_was_cut_and_continued_forks_as_one(server):
    conversation = new_conversation(server)
    ask(server, "responses", say("One", " two"), conversation=conversation, max_tokens=1)
    cut = fork(server, conversation).json()["id"]
    for each in (conversation, cut):
        assert prompt_text(server, [], conversation=each).endswith("assistant\nOne")
    question, reply = listed(server, conversation)
    assert listed(server, fork(server, conversation).json()["id"]) == [question, reply]
    assert listed(server, fork(server, conversation, before=reply["id"]).json()["id"]) == [question]


def test_a_fork_is_refused_by_name_and_made_once_for_a_key(server):
    conversation = new_conversation(server, user("Q"))
    refused = [
        fork(server, conversation, {"Authorization": f"Bearer {OTHER_KEY}"}),
        fork(server, conversation, before="msg_unknown"),
    ]
    assert [(one.status_code, one.json()["error"]["param"]) for one in refused] == [
        (404, "conversation"),
        (404, "before"),
    ]
    assert fork(server, conversation, befor="msg_1").status_code == 400
    key = {"Idempotency-Key": uuid4().hex}
    assert fork(server, conversation, key).json() == fork(server, conversation, key).json()


def test_a_running_turn_locks_its_conversation_by_a_code_but_not_against_a_fork(server):
    conversation = new_conversation(server, user("Q"))
    running = Running(server, conversation=conversation)
    running.entry()
    locked, forked = post(server, "responses", say(), conversation=conversation), fork(server, conversation)
    running.cancel()
    assert (locked.status_code, locked.json()["error"]["code"]) == (409, "conversation_locked")
    assert len(listed(server, forked.json()["id"])) == 1


def test_deleting_a_reply_deletes_the_reasoning_that_led_to_it(tuned, talk):
    conversation, items, _ = talk
    delete = tuned.openai().conversations.items.delete
    delete(items[5]["id"], conversation_id=conversation)
    assert listed(tuned, conversation) == items[:4]
    forked = fork(tuned, conversation).json()["id"]
    assert prompt_text(tuned, [user("S")], conversation=forked, **SHOWN).count("assistant\n") == 2
    for item in reversed(items[:5]):  # As a client does that listed them first.
        delete(item["id"], conversation_id=conversation)
    assert listed(tuned, conversation) == []


def test_reasoning_stays_while_a_call_of_its_reply_does(tuned):
    conversation = new_conversation(tuned)
    said = "<think>Plan.</think>Looking." + calling()
    output = respond(tuned, "Q", said, conversation=conversation, tools=[function("look")])["output"]
    for item, left in zip(output[1:], (["reasoning", "function_call"], []), strict=True):
        tuned.openai().conversations.items.delete(item["id"], conversation_id=conversation)
        assert [each["type"] for each in listed(tuned, conversation)[1:]] == left
