"""Whatever the server returned, it takes back whole, and reads as it reads what is resent."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import responses as sdk
from openai.types.responses import response_function_web_search, response_output_item

from tests.support.apis import ask, assistant, post, user
from tests.support.checkpoint import prompt_ids
from tests.support.items import (
    SHOWN,
    calling,
    function,
    listed,
    new_conversation,
    prompt_text,
    respond,
    result_of,
    without_ids,
)
from tests.support.prompts import END, TOOLS, prompt_for
from tests.support.script import say

SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
GROUP = {"type": "namespace", "name": "birds", "description": "Birds.", "tools": [function("count")]}
EVERY_KIND = [function("look"), {"type": "custom", "name": "run"}, GROUP, SEARCH]

words = st.text("abcdefé", min_size=12, max_size=12)
item_ids = st.uuids().map(lambda made: f"item_{made.hex}")


def built(kind, **fields):
    """Valid by the SDK's own class, which also says which `type` it has."""
    named = {"id": item_ids} if "id" in kind.model_fields else {}
    for name in {"type", "role"} & kind.model_fields.keys() - fields.keys():
        named[name] = st.from_type(kind.model_fields[name].annotation)
    return st.builds(kind, **named, **fields)


def texts(kind, **fields):
    return st.lists(built(kind, text=words, **fields), min_size=1, max_size=3)


done = st.just("completed")
tools = st.lists(
    built(sdk.FunctionTool, name=words.map("t".__add__), strict=st.just(True)), min_size=1, max_size=2
)
results = words | texts(sdk.ResponseInputText)
messages = built(
    sdk.ResponseOutputMessage,
    status=done,
    content=texts(sdk.ResponseOutputText, annotations=st.just([])),
    phase=st.sampled_from([None, "commentary", "final_answer"]),
)
thoughts = built(
    sdk.ResponseReasoningItem, summary=st.just([]), content=texts(sdk.response_reasoning_item.Content)
)
built_in = st.one_of(
    built(
        sdk.ResponseFunctionWebSearch,
        status=done,
        action=built(response_function_web_search.ActionSearch, query=words),
    ),
    built(sdk.ResponseCodeInterpreterToolCall, status=done, container_id=words, code=words),
    built(response_output_item.McpCall, name=words, server_label=words, arguments=words),
)
declarations = built(response_output_item.AdditionalTools, role=st.just("developer"), tools=tools)


@st.composite
def steps(draw):
    same = {"call_id": st.just(draw(item_ids))}
    named = {"name": words, "namespace": st.none() | words, **same}
    searched = {"status": done, "execution": st.just("client"), **same}
    function_call = built(sdk.ResponseFunctionToolCall, arguments=words.map('{{"a": "{}"}}'.format), **named)
    pairs = [
        (function_call, built(sdk.ResponseFunctionToolCallOutputItem, output=results, status=done, **same)),
        (
            built(sdk.ResponseCustomToolCall, input=words, **named),
            built(sdk.ResponseCustomToolCallOutput, output=results, **same),
        ),
        (
            built(sdk.ResponseToolSearchCall, arguments=st.fixed_dictionaries({"query": words}), **searched),
            built(sdk.ResponseToolSearchOutputItem, tools=tools, **searched),
        ),
    ]
    return [draw(thoughts), *map(draw, draw(st.sampled_from(pairs)))]


histories = st.lists(steps() | st.tuples(messages | built_in | declarations), min_size=1, max_size=4).map(
    lambda groups: [item.model_dump(exclude_none=True, by_alias=True) for group in groups for item in group]
)


def spoken(item):
    """The texts of an item that the model is to see."""
    parts = item.get("content") or item.get("output") or item.get("input") or ()
    names = [tool["name"] for tool in item.get("tools", ())]
    return [parts] if isinstance(parts, str) else [*(part["text"] for part in parts), *names]


@settings(max_examples=25)
@given(histories)
def test_the_sdks_items_are_kept_whole_and_give_one_prompt_however_they_came(server, items):
    items, fields = [user("Q"), *items], {"tools": [SEARCH], **SHOWN}
    resent = prompt_text(server, [*items, user("R")], store=False, **fields)
    assert all(text in resent for item in items for text in spoken(item))

    added = new_conversation(server, *items)
    assert len(server.openai().conversations.items.list(added, limit=100).data) == len(items)
    for sent, kept in zip(items[1:], listed(server, added)[1:], strict=True):
        assert {**sent, "id": kept["id"]}.items() <= kept.items()
    assert prompt_text(server, [user("R")], conversation=added, **fields) == resent

    first = respond(server, [*items, user("R")], "A", **fields)
    assert prompt_text(server, [user("S")], previous_response_id=first["id"], **fields) == prompt_text(
        server, [*items, user("R"), *first["output"], user("S")], **fields
    )


@pytest.mark.parametrize(
    "said",
    [
        "<think>Plan.</think>Done.",
        "<think>\nPlan.\n</think>\n\nDone.\n",
        "<think></think>Done.",
        "<think>Plan.</think>",
        "<think>Plan.</think>\n\n" + calling(word="owl") + "\n" + calling("birds__count") + "\n",
        "<think>Plan.</think>Looking.\n" + calling("run", input="ls") + calling("tool_search", query="owl"),
        '<think>Plan.</think><tool_call>\n{"name": "look", "arguments": {"word": "é"}}\n</tool_call>',
        "<think>Plan.</think>\n\n",
        "",
    ],
)
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_a_streamed_and_an_unstreamed_run_store_the_same_items(tuned, said, api):
    stored = []
    for stream in (False, True):
        conversation = new_conversation(tuned)
        fields = {"tools": EVERY_KIND if api == "responses" else TOOLS, "max_tokens": 200}
        ask(tuned, api, say(said, END), stream=stream, conversation=conversation, **fields)
        stored.append(without_ids(listed(tuned, conversation)))
    assert stored[0] == stored[1]


def test_every_part_of_a_reply_is_shown(server):
    parts = [{"type": "output_text", "text": text} for text in ("Kiwi. ", "Mango.")]
    for store in (False, True):
        assert "Kiwi. Mango." in prompt_text(server, [user("Q"), assistant(parts), user("R")], store=store)


@pytest.mark.parametrize("ids", ["all", "only the call's"])
@pytest.mark.parametrize("link", ["conversation", "previous_response_id"])
def test_a_stored_call_that_is_sent_again_stands_once(tuned, link, ids):
    fields = {"tools": [function("look")], **SHOWN}

    def prompt(again):
        linked = {"conversation": new_conversation(tuned)} if link == "conversation" else {}
        first = respond(tuned, "Q", "<think>Plan.</think>Looking.", calling(), **linked, **fields)
        output = [item if ids == "all" else {**item, "id": None} for item in first["output"]]
        items = [*(output if again else ()), result_of(output[-1])]
        return prompt_text(tuned, items, **linked or {link: first["id"]}, **fields)

    assert prompt(again=True) == prompt(again=False)


def test_so_does_one_in_a_chat_or_added_as_an_item(server):
    conversations = [new_conversation(server) for _ in range(2)]
    for conversation in conversations:
        script = say("Looking.", calling(), END)
        reply = post(server, "chat", script, conversation=conversation, tools=TOOLS).json()
    message = reply["choices"][0]["message"]
    answer = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Found."}
    prompt = prompt_text(server, [message, answer], "chat", conversation=conversations[1])
    assert (prompt.count("Looking."), prompt.count('"look"')) == (1, 1)

    call = listed(server, conversations[0])[-1]
    added = server.openai().conversations.items.create(conversations[0], items=[call, result_of(call)])
    assert [item.id for item in added.data] == [item["id"] for item in listed(server, conversations[0])[2:]]


def test_a_call_id_that_is_used_again_after_its_result_is_a_new_call(server):
    call = {"type": "function_call", "call_id": "call_1", "name": "look", "arguments": "{}"}
    conversation = new_conversation(server, user("Q"), call)
    for items in ([result_of(call), call, result_of(call)], [call, result_of(call)]):
        prompt = prompt_text(server, items, conversation=conversation)
    assert (prompt.count('"look"'), prompt.count("Found.")) == (3, 3)


def test_a_question_that_is_asked_again_after_the_result_is_a_new_one(server):
    call = {"type": "function_call", "call_id": "call_1", "name": "look", "arguments": "{}"}
    conversation = new_conversation(server, user("Why?"), call)
    prompt = prompt_text(server, [user("Why?"), result_of(call), user("Why?")], conversation=conversation)
    assert [part.count("Why?") for part in prompt.split("Found.")] == [1, 1]
    assert prompt_text(server, [user("Why?")], conversation=conversation).count("Why?") == 3


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
def test_a_tool_that_an_earlier_item_gave_can_be_called_on_a_chained_turn(server, kind):
    search = {"type": "tool_search_call", "call_id": "c", "arguments": {}}
    giving = {
        "additional_tools": [{"type": kind, "role": "developer", "tools": [GROUP]}],
        "tool_search_output": [search, {"type": kind, "call_id": "c", "tools": [GROUP]}],
    }
    first = respond(server, [user("Q"), *giving[kind]], "A")
    (call,) = respond(server, "R", calling("birds__count"), previous_response_id=first["id"])["output"]
    assert (call["namespace"], call["name"]) == ("birds", "count")


def test_a_chat_shows_a_namespaced_call_by_the_name_that_the_model_wrote(server):
    conversation = new_conversation(server)
    respond(server, "Q", calling("birds__count"), conversation=conversation, tools=[GROUP])
    assert '"birds__count"' in prompt_text(server, [user("R")], "chat", conversation=conversation)


def test_input_may_be_left_out_only_after_a_history(server):
    client, extra = server.openai(), {"vllm_xargs": say("A", END)}
    first = client.responses.create(conversation=new_conversation(server, user("Q")), extra_body=extra)
    assert client.responses.create(previous_response_id=first.id, extra_body=extra).output_text == "A"
    assert server.http.post("/v1/responses", json={}).status_code == 400
    unknown = server.http.post("/v1/responses", json={"previous_response_id": "resp_unknown"})
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "previous_response_not_found")


def test_an_input_item_gets_a_new_id(server):
    sent = {**user("Q"), "type": "message", "id": "msg_mine"}
    inputs = server.http.get(f"/v1/responses/{respond(server, [sent])['id']}/input_items").json()["data"]
    stored = [*inputs, *listed(server, new_conversation(server, sent))]
    assert len({sent["id"], *(item["id"] for item in stored)}) == 3


@pytest.mark.parametrize(("text", "shown"), [("Kiwi.", ["Kiwi."]), ("Mango.", ["Kiwi.", "Mango."])])
def test_a_message_with_a_stored_id_is_new_only_if_it_was_edited(server, text, shown):
    conversation = new_conversation(server, user("Kiwi."))
    again = {**user(text), "type": "message", "id": listed(server, conversation)[0]["id"]}
    given = prompt_for(server, [again, user("R")], "responses", conversation=conversation)
    assert given == prompt_ids([*map(user, shown), user("R")])


def test_a_result_of_the_last_turn_that_is_sent_again_stands_once(server):
    first, second = (
        {"type": "function_call", "call_id": id_, "name": "look", "arguments": "{}"} for id_ in "ab"
    )
    conversation = new_conversation(server, user("Q"), first, result_of(first, "Rain."), second)
    prompt = prompt_text(
        server, [result_of(first, "Rain."), result_of(second, "Sun.")], conversation=conversation
    )
    assert (prompt.count("Rain."), prompt.count("Sun.")) == (1, 1)


SEARCHED = [
    {"type": "tool_search_call", "call_id": "c", "arguments": {}},
    {"type": "tool_search_output", "call_id": "c", "tools": [function("look")]},
]
DECLARED = [{"type": "additional_tools", "role": "developer", "tools": [function("look")]}]
BUILT_IN = [
    {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "owls"},
    }
]


@pytest.mark.parametrize(
    ("api", "items"),
    [("chat", DECLARED), ("chat", BUILT_IN), ("responses", BUILT_IN)],
    ids=["additional tools", "a built-in call", "a built-in call on responses"],
)
def test_an_item_that_an_api_cannot_show_is_left_out_of_its_prompt(server, api, items):
    conversation = new_conversation(server, user("Q"), *items, assistant("A"))
    given = prompt_for(server, [user("R")], api, conversation=conversation)
    assert given == prompt_ids([user("Q"), assistant("A"), user("R")])


def test_a_chat_cannot_go_on_from_a_tool_search_and_is_told_which_item(server):
    conversation = new_conversation(server, user("Q"), *SEARCHED)
    refused = post(server, "chat", say(), conversation=conversation)
    assert (refused.status_code, listed(server, conversation)[1]["id"] in refused.text) == (400, True)
