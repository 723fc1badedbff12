"""Stored conversations, through the official SDK with strict validation."""

import json
import stat

import openai
import pytest

from tests.support.apis import PATHS, ask, assistant, post, request_body, user
from tests.support.checkpoint import prompt_ids, tokenizer
from tests.support.inside import POISON
from tests.support.live import ENDLESS, Running
from tests.support.prompts import END, SAMPLED, TOOLS, next_turn, prompt_for
from tests.support.script import ids, say
from tests.support.server import KEY, NAME, OTHER_KEY
from tests.support.sockets import raw_request

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def client(server):
    return server.openai()


@pytest.fixture
def conversation(client):
    return client.conversations.create().id


@pytest.fixture(params=["chat", "responses"])
def stored_api(request):
    return request.param


def texts(client, conversation):
    return [item.content[0].text for item in client.conversations.items.list(conversation, order="asc")]


def test_a_conversation_is_created_read_updated_and_deleted(client):
    created = client.conversations.create(metadata={"topic": "owls"}, items=[SYSTEM])
    assert client.conversations.retrieve(created.id) == created
    assert client.conversations.update(created.id, metadata={"topic": "cats"}).metadata == {"topic": "cats"}
    assert texts(client, created.id) == ["Be brief."]
    assert client.conversations.delete(created.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.conversations.retrieve(created.id)


def test_items_are_added_paged_read_and_deleted(server, client, conversation):
    items = client.conversations.items
    assert items.list(conversation).data == []
    added = items.create(conversation, items=[user(str(number)) for number in range(5)]).data
    page = items.list(conversation, limit=2)
    assert ([item.content[0].text for item in page.data], page.has_more) == (["4", "3"], True)
    assert [item.id for item in items.list(conversation, limit=2, order="asc")] == [item.id for item in added]
    assert items.retrieve(added[1].id, conversation_id=conversation) == added[1]
    assert items.delete(added[1].id, conversation_id=conversation).id == conversation
    with pytest.raises(openai.NotFoundError):
        items.retrieve(added[1].id, conversation_id=conversation)
    assert prompt_for(server, [user("5")], conversation=conversation) == prompt_ids([*map(user, "02345")])


def test_a_session_equals_a_recompute_whichever_api_takes_each_turn(server, client, stream):
    conversation, seen = client.conversations.create(items=[SYSTEM]).id, [SYSTEM]
    for turn, api in enumerate(["chat", "responses", "responses", "chat"]):
        script = say(f" naïve {turn}\n", "STOP", "unseen")
        answer = ask(
            server,
            api,
            script,
            messages=[user(f"Q{turn}")],
            stream=stream,
            conversation=conversation,
            stop="STOP",
        )
        assert server.given(script)["prompt"] == prompt_ids([*seen, user(f"Q{turn}")])
        seen += [user(f"Q{turn}"), assistant(answer.text)]
    assert texts(client, conversation) == [message["content"] for message in seen]


def test_the_history_policy_applies_to_a_stored_conversation(server, conversation, stored_api, stream):
    fields = {"conversation": conversation, "history": SAMPLED, "stream": stream}
    expected = prompt_for(server, [user("Q")], stored_api, "hel", "lo", END, **fields)
    for api in ("responses", "chat"):
        expected += ids("hel", "lo") + next_turn("R")
        assert prompt_for(server, [user("R")], api, "hel", "lo", END, **fields) == expected


def test_after_a_change_of_template_a_conversation_goes_on_from_its_messages(server, conversation):
    fields = {"conversation": conversation, "history": SAMPLED}
    prompt_for(server, [user("Q")], "chat", "hel", "lo", END, **fields)
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    assert prompt_for(server, [user("R")], chat_template=template, **fields) == ids("Q</s>hello</s>R</s>")


def test_a_tool_call_made_on_chat_is_answered_on_responses(server, client, conversation, stream):
    call = json.dumps({"name": "look", "arguments": {"word": "owl"}})
    script = say("<tool_call>", call, "</tool_call>", END)
    ask(server, "chat", script, conversation=conversation, tools=TOOLS, stream=stream)
    stored = client.conversations.items.list(conversation).data[0]
    assert (stored.type, stored.name) == ("function_call", "look")
    result = {"type": "function_call_output", "call_id": stored.call_id, "output": "a bird"}
    given = tokenizer().decode(prompt_for(server, [result], "responses", conversation=conversation))
    assert f"<tool_call>{call}</tool_call>{END}\n<|im_start|>tool\na bird{END}" in given
    assert client.conversations.items.list(conversation).data[1].output == "a bird"


def test_a_stopped_turn_is_kept_as_seen_and_can_be_continued(
    server, client, conversation, stored_api, stream
):
    running = Running(server, stored_api, stream=stream, conversation=conversation)
    running.entry(tokens=2)
    partial = running.cancel().text
    stopped = client.conversations.items.list(conversation).data[0]
    assert (stopped.content[0].text, stopped.status) == (partial, "incomplete")

    fields = {"conversation": conversation, "stream": stream, "continue_final_message": True}
    given = prompt_for(server, [], stored_api, " done", END, **fields)
    assert given == prompt_ids([user("Hello"), assistant(partial)], continue_final_message=True)
    whole = [user("Hello"), assistant(f"{partial} done"), user("R")]
    assert client.conversations.items.list(conversation).data[0].status == "completed"
    assert prompt_for(server, [user("R")], conversation=conversation) == prompt_ids(whole)


def test_a_turn_cut_before_its_first_token_leaves_only_its_question(server, conversation, stored_api, stream):
    ask(server, stored_api, say(step_ms=200), stream=stream, conversation=conversation, max_time=1e-6)
    given = prompt_for(server, [user("R")], conversation=conversation)
    assert given == prompt_ids([user("Hello"), user("R")])


def test_a_turn_that_failed_or_lost_its_client_is_not_stored(
    server, client, conversation, stored_api, stream
):
    script = say(step_ms=20)
    body = request_body(stored_api, script, stream=stream, conversation=conversation, max_tokens=ENDLESS)
    with raw_request(server, PATHS[stored_api], body):
        server.given(script)
    server.emitted(script)
    assert '"error"' in post(server, stored_api, say(POISON), stream=stream, conversation=conversation).text
    ask(server, stored_api, say("A", END), conversation=conversation)
    assert texts(client, conversation) == ["Hello", "A"]


def test_a_second_turn_at_once_is_a_conflict(server, client, conversation, stored_api):
    running = Running(server, conversation=conversation)
    running.entry()
    assert post(server, stored_api, say(), conversation=conversation).status_code == 409
    with pytest.raises(openai.ConflictError):
        client.conversations.items.create(conversation, items=[user("R")])
    client.conversations.update(conversation, metadata={"still": "editable"})
    running.cancel()
    assert len(texts(client, conversation)) == 2
    assert client.conversations.retrieve(conversation).metadata == {"still": "editable"}


def test_a_conversation_deleted_during_a_turn_stays_deleted(server, client, conversation):
    running = Running(server, "responses", conversation=conversation)
    running.entry()
    client.conversations.delete(conversation)
    response_id = running.cancel().id
    assert server.http.get(f"/v1/conversations/{conversation}").status_code == 404
    assert server.http.get(f"/v1/responses/{response_id}").status_code == 404


def test_another_owner_finds_nothing(server, client, conversation):
    item = client.conversations.items.create(conversation, items=[user("secret")]).data[0].id
    other, base = {"Authorization": f"Bearer {OTHER_KEY}"}, f"/v1/conversations/{conversation}"
    for method, path, body in [
        ("GET", base, None),
        ("POST", base, {"metadata": {}}),
        ("DELETE", base, None),
        ("GET", f"{base}/items", None),
        ("POST", f"{base}/items", {"items": [user("x")]}),
        ("GET", f"{base}/items/{item}", None),
        ("DELETE", f"{base}/items/{item}", None),
        ("POST", PATHS["chat"], request_body("chat", say(), conversation=conversation)),
        ("POST", PATHS["responses"], request_body("responses", say(), conversation={"id": conversation})),
    ]:
        assert server.http.request(method, path, json=body, headers=other).status_code == 404, (method, path)
    assert texts(client, conversation) == ["secret"]


def test_where_a_conversation_cannot_be_used_it_is_refused(server, conversation):
    chat = {"model": NAME, "messages": [user("Q")], "conversation": conversation}
    for response in [
        post(server, "chat", say(), conversation=conversation, n=2),
        post(server, "completions", say(), conversation=conversation),
        post(server, "messages", say(), conversation=conversation),
        server.http.post("/invocations", json=chat),
        server.http.post("/tokenize", json=chat),
    ]:
        assert (response.status_code, "conversation" in response.text) == (400, True)


def test_a_conversation_has_a_size_limit(tuned):
    conversation = tuned.openai().conversations.create(items=[user("x" * 60_000)]).id
    response = post(tuned, "chat", say(), messages=[user("y" * 6000)], conversation=conversation)
    assert (response.status_code, "65536 bytes" in response.text) == (400, True)


def test_truncation_drops_whole_turns_in_large_steps_and_deletes_nothing(server, client, stored_api, stream):
    conversation = client.conversations.create(items=[SYSTEM]).id
    seen, starts = [], set()
    for turn in range(16):
        question, script = user(f"Turn {turn}: " + "word " * 600), say("A", END)
        fields = {"conversation": conversation, "truncation": "auto", "stream": stream, "max_tokens": 1000}
        response = post(server, stored_api, script, messages=[question], **fields)
        dropped = int(response.headers["Turnstile-Dropped-Turns"])
        assert f'"dropped_turns":{dropped}' in response.text
        given = server.given(script)["prompt"]
        assert given == prompt_ids([SYSTEM, *seen[2 * dropped :], question])
        assert len(given) <= 8192 - 1000
        seen += [question, assistant("A")]
        starts.add(dropped)
    assert 2 <= len(starts) <= 3
    assert len(texts(client, conversation)) == 1 + len(seen)
    error = post(server, stored_api, say(), conversation=conversation).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_the_store_is_announced_private_and_holds_no_key(server, client):
    client.conversations.create(items=[user("Q")])
    folder = server.folder / "turnstile"
    assert f"kept in {folder / 'store.db'} until they have been idle for 30 days" in server.log
    for file in folder.iterdir():
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert KEY.encode() not in file.read_bytes()


@pytest.mark.parametrize(("count", "status"), [(100, 200), (101, 400)])
def test_one_call_adds_up_to_a_hundred_items(server, conversation, count, status):
    for path in ("", f"/{conversation}/items"):
        response = server.http.post(f"/v1/conversations{path}", json={"items": [user("Q")] * count})
        assert response.status_code == status


def test_no_item_can_be_deleted_while_a_turn_runs(server, client, conversation):
    (item,) = client.conversations.items.create(conversation, items=[user("Q")]).data
    running = Running(server, conversation=conversation)
    running.entry()
    refused = server.http.delete(f"/v1/conversations/{conversation}/items/{item.id}")
    running.cancel()
    assert (refused.status_code, texts(client, conversation)[0]) == (409, "Q")


def test_under_store_false_a_conversation_gets_the_turn_but_the_response_is_not_kept(
    server, client, conversation, stream
):
    answer = ask(server, "responses", say("A", END), conversation=conversation, store=False, stream=stream)
    assert texts(client, conversation) == ["Hello", "A"]
    assert server.http.get(f"/v1/responses/{answer.id}").status_code == 404


def test_a_stream_says_in_its_first_chunk_how_much_was_dropped(server, stored_api):
    messages = [user("word " * 7000), assistant("A"), user("R")]
    first = ask(
        server, stored_api, say(END), messages=messages, truncation="auto", max_tokens=4000, stream=True
    ).events[0]
    told = first.get("response", first)
    assert (told["dropped_turns"], told["dropped_steps"]) == (1, 0)
