"""The routes that count or render a prompt give the one that the engine would get."""

from uuid import uuid4

import openai
import pytest

from tests.support.apis import PATHS, ask, assistant, post, request_body, user
from tests.support.items import SHOWN, calling, function, new_conversation, reference, respond, result_of
from tests.support.live import Running
from tests.support.loops import TASK, steps
from tests.support.prompts import DROP, END, EOS, KEEP, SAMPLED, prompt_for
from tests.support.script import say, spelled
from tests.support.server import NAME, OTHER_KEY

COUNTS = {"responses": "input_tokens", "messages": "count_tokens"}


def assert_foretold(server, api, messages, **fields):
    body = request_body(api, None, messages=messages, **fields)
    rendered = server.http.post(f"{PATHS[api]}/render", json=body)
    counted = server.http.post(f"{PATHS[api]}/{COUNTS[api]}", json=body) if api in COUNTS else None
    given = prompt_for(server, messages, api, **fields)
    assert rendered.json().get("token_ids") == given, rendered.text
    assert counted is None or counted.json().get("input_tokens") == len(given), counted.text


@pytest.mark.parametrize("history", [{}, KEEP, DROP, SAMPLED], ids=["template", "keep", "drop", "sampled"])
def test_under_each_policy(server, chat_api, history):
    question = user(f"Is {END} a marker? {uuid4()}")
    prompt_for(server, [question], chat_api, *spelled("Yes"), "STOP", stop="STOP", history=history)
    assert_foretold(server, chat_api, [question, assistant("Yes" + EOS), user("Why?")], history=history)


def test_under_truncation(server, chat_api):
    assert_foretold(server, chat_api, [TASK, *steps(chat_api)], truncation="auto", max_tokens=5000)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_on_a_conversation_which_gains_nothing(server, api):
    client = server.openai()
    fields = {"conversation": client.conversations.create().id, "history": SAMPLED}
    prompt_for(server, [user("Q")], api, *spelled("Yes"), END, **fields)
    assert_foretold(server, api, [user("R")], **fields)
    assert len(client.conversations.items.list(fields["conversation"]).data) == 4


def test_on_a_chain_and_in_the_background(server):
    first = ask(server, "responses", say("A", END))
    assert_foretold(server, "responses", [user("R")], previous_response_id=first.id, instructions="Be brief.")
    body = {"input": "R", "previous_response_id": first.id}
    plain, background = (
        server.http.post("/v1/responses/input_tokens", json=body | more).json()
        for more in ({}, {"background": True, "stream": True})
    )
    assert plain == background


def test_openais_sdk_gets_the_usage_of_the_same_request(server):
    client = server.openai()
    tools = [{"type": "function", "name": "look", "parameters": {"type": "object"}}]
    asked = {"model": NAME, "input": "Q", "instructions": "Be brief.", "tools": tools}
    asked["conversation"] = client.conversations.create(items=[user("Hello"), assistant("Hi")]).id
    counted = client.responses.input_tokens.count(**asked)
    usage = ask(server, "responses", say(END), **asked).events[0]["usage"]
    assert (counted.object, counted.input_tokens) == ("response.input_tokens", usage["input_tokens"])


def test_a_count_does_not_wait_for_a_running_turn_nor_read_anothers_history(server):
    conversation = server.openai().conversations.create().id
    running = Running(server, "responses", conversation=conversation, stream=True)
    running.entry()
    asked = {"model": NAME, "input": "Q"}
    count = server.openai().responses.input_tokens.count
    assert count(**asked, conversation=conversation) == count(**asked)
    running.cancel()
    with pytest.raises(openai.NotFoundError):
        server.openai(OTHER_KEY).responses.input_tokens.count(**asked, conversation=conversation)
    with pytest.raises(openai.NotFoundError):
        count(model="another", input="Q")


def test_a_prompt_that_does_not_fit_is_counted_but_not_rendered(server):
    body = {"input": "word " * 9000}
    counted = server.http.post("/v1/responses/input_tokens", json=body).json()["input_tokens"]
    for response in (server.http.post("/v1/responses/render", json=body), post(server, "responses", **body)):
        assert f"has {counted} tokens" in response.json()["error"]["message"]


def test_a_rendered_request_keeps_its_stops(server):
    body = {"messages": [user("Q")], "stop": ["STOP"], "stop_token_ids": [7]}
    params = server.http.post("/v1/chat/completions/render", json=body).json()["sampling_params"]
    assert (params["stop"], params["stop_token_ids"]) == (["STOP"], [7])


@pytest.mark.parametrize("history", [KEEP, SAMPLED], ids=["keep", "sampled"])
def test_tokenize_refuses_a_policy_that_reads_earlier_turns_as_no_key_guards_it(server, history):
    refused = server.http.post("/tokenize", json={"messages": [user("Q")], "history": history})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "history")


def test_a_prefill_is_counted_and_rendered_open(server):
    assert_foretold(server, "messages", [user("Q"), assistant("It is")])


def test_with_references_repeated_calls_and_tools_that_an_earlier_turn_declared(server):
    declaring = {"type": "additional_tools", "role": "developer", "tools": [function("look")]}
    first = respond(server, [declaring, user("Q")], calling())
    (call,) = first["output"]
    assert_foretold(server, "responses", [declaring, user("Q"), reference(call), result_of(call)])
    for items in ([result_of(call)], [call, result_of(call)], [reference(call), result_of(call)], "R"):
        assert_foretold(server, "responses", items, previous_response_id=first["id"])


@pytest.mark.parametrize("ending", [[], ["It is"]], ids=["a question", "a cut reply"])
def test_with_no_input(server, ending):
    conversation = new_conversation(server, user("Q"))
    if ending:
        ask(server, "responses", say(*ending), input=None, max_tokens=2, conversation=conversation)
    assert_foretold(server, "responses", [], input=None, conversation=conversation)


def test_with_a_sealed_thought(tuned):
    fields = {"tools": [function("look")], "store": False, "history": {"tokens": "canonical"}, **SHOWN}
    thought, call = respond(tuned, [user("Q")], "<think>Let me look.</think>", calling(), **fields)["output"]
    items = [user("Q"), {**thought, "content": None}, call, result_of(call)]
    assert_foretold(tuned, "responses", items, **fields)
