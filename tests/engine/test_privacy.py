"""Who can list a conversation, and what is left in the store of what was deleted or never stored."""

import sqlite3
from array import array
from contextlib import closing
from uuid import uuid4

import openai
import pytest

from tests.support.apis import ask, assistant, post, user
from tests.support.live import ENDLESS, live
from tests.support.processes import eventually
from tests.support.prompts import END, SAMPLED, next_turn, prompt_for
from tests.support.script import ids, say
from tests.support.server import NEW_KEY

SYSTEM = {"role": "system", "content": "It is late."}


@pytest.fixture
def secret():
    return uuid4().hex


def copies(server, text):
    with closing(sqlite3.connect(server.folder / "turnstile/store.db")) as db:
        forms = text.encode(), array("I", ids(text)).tobytes()
        query = "SELECT count(*) FROM entries WHERE instr(value, ?) OR instr(value, ?)"
        return db.execute(query, forms).fetchone()[0]


def test_an_owner_lists_its_own_conversations_newest_first(tuned):
    def listed(**query):
        page = tuned.http.get("/v1/conversations", params=query, headers=tenant).raise_for_status().json()
        return page["data"], page["has_more"]

    tenant = {"X-Tenant": uuid4().hex}
    assert listed() == ([], False)
    made = [
        tuned.http.post("/v1/conversations", json={"metadata": {"n": n}}, headers=tenant).json()
        for n in "ABC"
    ]
    foreign = tuned.openai().conversations.create().id
    assert listed(limit=2) == ([made[2], made[1]], True)
    assert listed(limit=2, after=made[1]["id"]) == ([made[0]], False)
    assert listed(order="asc") == (made, False)
    assert tuned.http.get("/v1/conversations", params={"after": foreign}, headers=tenant).status_code == 404


def test_a_key_that_replaces_another_has_its_conversations(server, tuned):
    created = tuned.openai().conversations.create()
    assert tuned.openai(NEW_KEY).conversations.retrieve(created.id) == created
    with pytest.raises(openai.NotFoundError):  # This server has not been told of the rotation.
        server.openai(NEW_KEY).conversations.retrieve(server.openai().conversations.create().id)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("store", [False, None])
def test_under_sampled_store_false_writes_nothing_and_still_keeps_the_ids(server, secret, api, store):
    fields = {"history": SAMPLED, "store": store}
    first = prompt_for(server, [user(secret)], api, "hel", "lo", END, **fields)
    second = prompt_for(server, [user(secret), assistant("hello"), user("R")], api, END, **fields)
    assert second == first + ids("hel", "lo") + next_turn("R")
    assert bool(copies(server, secret)) is (store is None)


def test_a_deleted_item_is_in_no_later_turns_ids(server, secret):
    client = server.openai()
    conversation = client.conversations.create(items=[user(secret)]).id
    for text in "ABC":
        fields = {"conversation": conversation, "history": SAMPLED, "instructions": f"The time is {text}."}
        ask(server, "responses", say("hel", "lo", END), messages=[user(text)], **fields)
    first = client.conversations.items.list(conversation, order="asc").data[0]
    client.conversations.items.delete(first.id, conversation_id=conversation)
    assert not copies(server, secret)


def test_deleting_a_conversation_deletes_its_running_background_response(server, secret):
    client = server.openai()
    conversation = client.conversations.create().id
    fields = {"conversation": conversation, "background": True, "headers": {"X-Request-Id": secret[:8]}}
    running = post(
        server, "responses", say(step_ms=20), messages=[user(secret)], max_tokens=ENDLESS, **fields
    )
    assert copies(server, secret)
    client.conversations.delete(conversation)
    with pytest.raises(openai.NotFoundError):
        client.responses.input_items.list(running.json()["id"])
    server.http.post(f"/v1/requests/{secret[:8]}/cancel")
    eventually(lambda: not live(server, secret[:8]))
    assert not copies(server, secret)


@pytest.mark.parametrize("way", ["conversation", "previous_response_id"])
def test_a_prompt_that_a_later_reply_echoes_goes_with_what_it_spells_out(server, secret, way):
    client = server.openai()
    on = {"conversation": client.conversations.create().id} if way == "conversation" else {}
    first = ask(server, "responses", say("A", END), messages=[user(secret)], **on)
    echoing = {"enable_response_messages": True, **(on or {way: first.id})}
    later = post(server, "responses", say("B", END), **echoing).json()
    ask(server, "responses", say("C", END), previous_response_id=later["id"])
    assert secret in str(later["input_messages"])
    assert server.http.get(f"/v1/responses/{later['id']}").json() == later
    if on:
        ask(server, "chat", say(END), return_prompt_text=True, headers={"Idempotency-Key": secret[:8]}, **on)
        item = client.conversations.items.list(on[way], order="asc").data[0]
        client.conversations.items.delete(item.id, conversation_id=on[way])
    else:
        client.responses.delete(first.id)
    assert not copies(server, secret)
    assert server.http.get(f"/v1/responses/{later['id']}").json() == later | {"input_messages": None}


def test_a_resent_chat_with_a_clock_stores_each_question_once(server, secret):
    talk = [user(" ".join(secret * 2))]
    for minute in range(4):
        clock = {"role": "system", "content": f"It is minute {minute}."}
        reply = ask(
            server, "chat", say(f"{secret[:8]} {minute}", END), messages=[clock, *talk], history=SAMPLED
        )
        talk += [assistant(reply.text), user("Go on.")]
    assert copies(server, " ".join(secret * 2)) == 1

    # The last turn's ids are whole all the same.
    script = say("hel", "lo", END)
    ask(server, "chat", script, messages=[SYSTEM, *talk], history=SAMPLED)
    again = prompt_for(server, [SYSTEM, *talk, assistant("hello"), user("R")], history=SAMPLED)
    assert again == server.given(script)["prompt"] + ids("hel", "lo") + next_turn("R")


def test_a_cut_thought_is_gone_only_with_both_responses(tuned, secret):
    begun = ids("<think>", secret)
    cut = ask(tuned, "responses", say(*begun), max_tokens=len(begun))
    rest = ask(tuned, "responses", say("</think>", "A", END), messages=[], previous_response_id=cut.id)
    left = []
    for response in (cut, rest):
        tuned.openai().responses.delete(response.id)
        left.append(bool(copies(tuned, secret)))
    assert left == [True, False]
