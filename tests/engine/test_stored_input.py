"""Nothing that a client or the model wrote can wedge a conversation, and nothing refused is stored."""

import json
import sqlite3
from contextlib import closing
from uuid import uuid4

import pytest

from tests.support.apis import ask, assistant, post, user
from tests.support.checkpoint import tokenizer
from tests.support.prompts import END, SAMPLED, TOOLS, next_turn, prompt_for
from tests.support.script import ids, say

APIS = ["chat", "responses"]
OFFERED = {"chat": TOOLS, "responses": [{"type": "function", **TOOLS[0]["function"]}]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
STRICT = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Out of order') }}{% endif %}"
    "{% if m.tool_calls and (loop.nextitem or {}).role != 'tool' %}"
    "{{ raise_exception('No result') }}{% endif %}"
    "{{ m.content }}{% endfor %}"
)
SYSTEM = {"role": "system", "content": "S"}
HALF = r'{"word": "cut \ud83d"}'


def call(arguments="{}", **fields):
    return {"type": "function_call", "call_id": "call_1", "name": "look", "arguments": arguments} | fields


def result(output):
    return {"type": "function_call_output", "call_id": "call_1", "output": output}


def calling(arguments, name="look"):
    return "<tool_call>", f'{{"name": "{name}", "arguments": {arguments}}}', "</tool_call>"


@pytest.fixture
def conversation(server):
    return server.openai().conversations.create().id


def send(server, path, items, **fields):
    """httpx itself would not write half a surrogate pair."""
    body, headers = json.dumps({"items": items, **fields}), {"Content-Type": "application/json"}
    return server.http.post(f"/v1/conversations{path}", content=body, headers=headers)


def items_in(server, conversation):
    return server.http.get(f"/v1/conversations/{conversation}/items?order=asc").json()["data"]


def next_prompt(server, api, **fields):
    return tokenizer().decode(prompt_for(server, [user("R")], api, **fields))


def stored_unchecked(server, item):
    """A conversation that holds `item`, as the first release could store it."""
    stand_in = uuid4().hex
    conversation = server.openai().conversations.create(items=[user(stand_in)]).id
    turn = {"items": [{"id": "old_1", "type": "message", "status": "completed", **item}], "response": None}
    stored = json.dumps(turn, ensure_ascii=False).encode("utf-8", "surrogatepass")
    with closing(sqlite3.connect(server.folder / "turnstile" / "store.db")) as store, store:
        changed = store.execute(
            "UPDATE entries SET value = ? WHERE instr(value, ?)", (stored, stand_in.encode())
        )
        assert changed.rowcount == 1
    return conversation


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (user("cut \ud83d"), "surrogate"),
        (call(name="\udc00"), "surrogate"),
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "\ud83d"}]}, "surrogate"),
        (user([IMAGE]), "not a multimodal model"),
        (result([IMAGE]), "not a multimodal model"),
    ],
)
def test_an_item_that_no_prompt_could_hold_is_refused_by_name(server, conversation, item, cause):
    for path in ("", f"/{conversation}/items"):
        error = send(server, path, [user("Q"), item]).json()["error"]
        assert (error["code"], error["param"], cause in error["message"]) == (400, "items[1]", True)
    assert items_in(server, conversation) == []


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (HALF, '{"word": "cut \ufffd"}'),
        (r'{"\uDC00": "\ud83e\udd9c \\ud83d"}', '{"\ufffd": "🦜 \\\\ud83d"}'),
        ("[" * 1200, '{"arguments": "[[['),
        ('{"a":' * 600 + r'"\n"' + "}" * 600, r'{"arguments": "{\"a\":'),
        (f'{{"a": {"1" * 4301}}}', r'{"arguments": "{\"a\": 111'),
    ],
    ids=["half a pair", "beside a whole one", "never closed", "deep", "a long number"],
)
def test_arguments_that_vllm_fails_on_are_rendered_stored_as_resent(server, conversation, arguments, shown):
    items = [user("Q"), call(arguments), result("A")]
    send(server, f"/{conversation}/items", items).raise_for_status()
    resent = prompt_for(server, [*items, user("R")], "responses")
    assert f'"arguments": {shown}' in tokenizer().decode(resent)
    assert prompt_for(server, [user("R")], conversation=conversation) == resent
    assert items_in(server, conversation)[1]["arguments"] == arguments


@pytest.mark.parametrize("api", APIS)
def test_half_a_pair_in_the_models_call_is_told_and_stored_as_written(server, conversation, api, stream):
    script = say(*calling(HALF), END)
    answer = ask(server, api, script, conversation=conversation, tools=OFFERED[api], stream=stream)
    assert (answer.error, items_in(server, conversation)[-1]["arguments"]) == (None, HALF)
    for later in APIS:
        assert "cut \ufffd" in next_prompt(server, later, conversation=conversation)


def test_a_chain_goes_on_from_the_sampled_ids_of_such_a_call(server):
    script, fields = say(*calling(HALF), END), {"tools": OFFERED["responses"], "history": SAMPLED}
    first = ask(server, "responses", script, **fields)
    given = prompt_for(server, [user("R")], "responses", previous_response_id=first.id, **fields)
    assert given == server.given(script)["prompt"] + ids(*calling(HALF)) + next_turn("R")


@pytest.mark.parametrize(
    ("api", "written", "shown"),
    [
        ("chat", assistant([{"type": "refusal", "refusal": "No."}]), "assistant\nNo."),
        ("chat", {"role": "assistant", "refusal": "No."}, "assistant\nNo."),
        (
            "chat",
            assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "No."}]),
            "assistant\nHm.\nNo.",
        ),
        (
            "responses",
            {"type": "custom_tool_call", "call_id": "call_1", "name": "run", "input": "é"},
            '{"name": "run", "arguments": {"input": "é"}}',
        ),
        ("responses", {**result("A"), "type": "custom_tool_call_output"}, "tool\nA"),
    ],
    ids=["a refusal part", "a refusal", "a thought", "a custom call", "its result"],
)
def test_what_one_api_stored_both_read(server, conversation, api, written, shown):
    prompt_for(server, [user("Q"), written, user("Q")], api, conversation=conversation)
    for later in APIS:
        assert shown in next_prompt(server, later, conversation=conversation)


@pytest.mark.parametrize(
    ("item", "shown"),
    [
        (user([{"type": "input_text", "text": "cut \ud83d"}]), "user\ncut \ufffd"),
        (user([{"type": "summary_text", "text": "Q"}]), "user\nQ"),
        (result([{"type": "reasoning_text", "text": "A"}]), "tool\nA"),
        ({"type": "web_search_call", "action": {"type": "search", "query": "owls"}}, "user\nR"),
        ({"type": "mcp_call", "server_label": "repo", "name": "list", "arguments": "{}"}, "user\nR"),
    ],
    ids=["half a pair", "a summary as a question", "a thought as a result", "a search", "an MCP call"],
)
def test_what_the_first_release_stored_is_listed_and_rendered(server, item, shown):
    conversation = stored_unchecked(server, item)
    assert items_in(server, conversation)[0]["id"] == "old_1"
    for api in APIS:
        assert shown in next_prompt(server, api, conversation=conversation)


@pytest.mark.parametrize("api", APIS)
def test_a_stored_image_that_cannot_be_used_is_named_so_that_it_can_be_deleted(server, api, stream):
    conversation = stored_unchecked(server, user([{**IMAGE, "detail": "auto"}]))
    error = post(server, api, say(), conversation=conversation, stream=stream).json()["error"]
    assert (error["code"], "The stored item old_1 cannot be used" in error["message"]) == (400, True)
    server.openai().conversations.items.delete("old_1", conversation_id=conversation)
    ask(server, api, say(END), conversation=conversation)


@pytest.mark.parametrize(
    ("before", "item", "after", "cause"),
    [
        ([user("Q"), assistant("A")], SYSTEM, [], "Out of order"),
        ([SYSTEM, user("Q")], SYSTEM, [user("Q"), assistant("A")] * 3, "Out of order"),
        ([user("Q"), *[call(), result("A")] * 2, assistant("A"), user("Q")], call(), [], "No result"),
    ],
    ids=["last", "early", "a call after answered ones"],
)
def test_the_item_that_a_template_rejects_is_named(server, conversation, before, item, after, cause):
    added = send(server, f"/{conversation}/items", [*before, item, *after]).json()["data"]
    culprit, fields = added[len(before)]["id"], {"conversation": conversation, "chat_template": STRICT}
    message = post(server, "chat", say(), **fields).json()["error"]["message"]
    assert f"The stored item {culprit} cannot be used: {cause}." in message
    server.openai().conversations.items.delete(culprit, conversation_id=conversation)
    ask(server, "chat", say(END), **fields)


@pytest.mark.parametrize(
    ("messages", "template"),
    [([SYSTEM, user("R")], STRICT), ([user("R")], "{{ raise_exception('Out of order') }}")],
    ids=["its messages", "its template"],
)
def test_no_item_is_blamed_for_a_fault_of_the_request(server, conversation, messages, template):
    send(server, f"/{conversation}/items", [user("Q"), assistant("A")]).raise_for_status()
    refused = post(
        server, "chat", say(), messages=messages, conversation=conversation, chat_template=template
    )
    assert refused.json()["error"]["message"] == "Out of order"
    assert len(items_in(server, conversation)) == 2


@pytest.mark.parametrize("metadata", [{"note": "cut \ud83d"}, {"\udc00": "note"}])
def test_metadata_with_half_a_pair_is_refused_and_not_stored(server, conversation, metadata):
    conversations = server.openai().conversations
    for path in ("", f"/{conversation}"):
        assert send(server, path, [], metadata=metadata).status_code == 400
    newest = server.http.get("/v1/conversations?limit=1").json()["data"][0]
    assert (newest["id"], conversations.retrieve(conversation).metadata) == (conversation, {})


def test_nul_is_a_character_like_any_other(server, conversation):
    items = [user("Q\0"), call(call_id="\0", name="\0"), {**result("\0"), "call_id": "\0"}]
    send(server, f"/{conversation}", [], metadata={"\0": "\0"}).raise_for_status()
    send(server, f"/{conversation}/items", items).raise_for_status()
    prompt_for(server, [user("Q")], "chat", "A\0", END, conversation=conversation)
    for api in APIS:
        assert next_prompt(server, api, conversation=conversation).count("\0") == 3


@pytest.mark.parametrize("arguments", ["", '{"word": "cu', "[1]", "null", '{"a": NaN}'])
def test_a_call_whose_arguments_are_no_object_is_rendered(server, conversation, arguments):
    send(server, f"/{conversation}/items", [user("Q"), call(arguments), result("A")]).raise_for_status()
    for api in APIS:
        assert '{"name": "look"' in next_prompt(server, api, conversation=conversation)


@pytest.mark.parametrize("api", APIS)
def test_a_stored_reply_with_no_parts_is_an_empty_one(server, api):
    prompts = [
        next_prompt(server, api, conversation=send(server, "", [user("Q"), assistant(content)]).json()["id"])
        for content in ([], "")
    ]
    assert prompts[0] == prompts[1]


def test_an_item_of_the_first_release_can_be_referred_to_within_its_conversation(server):
    conversation = stored_unchecked(server, user([{"type": "input_text", "text": "Old."}]))
    sent = [{"type": "item_reference", "id": "old_1"}, user("R")]
    given = prompt_for(server, sent, "responses", conversation=conversation)
    assert tokenizer().decode(given).count("Old.") == 1


def test_deleting_the_response_that_holds_an_unusable_item_mends_its_chain(server):
    first = ask(server, "responses", say("A", END))
    holder = ask(
        server, "responses", say("B", END), messages=[SYSTEM, user("R")], previous_response_id=first.id
    )
    last = ask(server, "responses", say("C", END), previous_response_id=holder.id)
    culprit = server.openai().responses.input_items.list(holder.id, order="asc").data[0].id
    fields = {"previous_response_id": last.id, "chat_template_kwargs": {"chat_template": STRICT}}
    assert f"The stored item {culprit} cannot be used" in post(server, "responses", say(), **fields).text
    server.openai().responses.delete(holder.id)
    assert next_prompt(server, "responses", **fields) == "HelloAHelloCR"
