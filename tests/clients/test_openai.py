"""OpenAI's SDK, with every answer validated against its types."""

import asyncio
import json

import openai
import pytest

from tests.support.apis import user
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import KEY, NAME, OTHER_KEY

CALL = '<tool_call>{"name": "look", "arguments": {"word": "stile"}}</tool_call><|im_end|>'
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"word": {"type": "string"}}}}

ENDINGS = pytest.mark.parametrize(
    ("words", "how", "fields", "finish", "status", "reason"),
    [
        ("Hi<|im_end|> more", {}, {}, "stop", "completed", None),
        ("Hi STOP more", {}, {"stop": " STOP"}, "stop", "completed", " STOP"),
        ("Hi", {}, {"max_new_tokens": 1}, "length", "incomplete", None),
        ("Hi", {"cycle": 1}, {}, "length", "incomplete", "repetition_detected"),
        ("Hi", {"step_ms": 20}, {"max_time": 0.2}, "length", "incomplete", "deadline"),
    ],
    ids=["end of turn", "stop", "budget", "loop", "deadline"],
)


def saying(words, fields=None, **how):
    return {"model": NAME, "extra_body": {"vllm_xargs": say(words, **how), **(fields or {})}}


@pytest.fixture
def client(server):
    with server.openai() as made:
        yield made


def run_async(server, work):
    async def run():
        options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", **options) as client:
            return await work(client)

    return asyncio.run(run())


@ENDINGS
def test_every_ending_is_valid_on_chat(client, words, how, fields, finish, status, reason):
    request = {"messages": [user("Hello")], **saying(words, fields, **how)}
    whole = client.chat.completions.create(**request).choices[0]
    *_, last, usage = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in (whole, last.choices[0]):
        assert (choice.finish_reason, getattr(choice, "stop_reason", None)) == (finish, reason)
    assert usage.usage.prompt_tokens > 0


@ENDINGS
def test_every_ending_is_valid_on_responses(client, words, how, fields, finish, status, reason):
    request = {"input": "Hello", **saying(words, fields, **how)}
    whole = client.responses.create(**request)
    *_, last = client.responses.create(**request, stream=True)
    for response in (whole, last.response, client.responses.retrieve(whole.id)):
        assert (response.status, response.stop_reason) == (status, reason)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_raw_completion_stops_at_a_pattern(client):
    choice = client.completions.create(
        prompt="Count", **saying("one 22 three", {"stop_regex": r"\d\d"})
    ).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("one ", "stop", "22")


def test_the_stream_helpers_put_a_stopped_reply_together(client):
    request = saying("One two STOP three", {"stop": "STOP"})
    with client.chat.completions.stream(messages=[user("Hello")], **request) as stream:
        assert stream.get_final_completion().choices[0].message.content == "One two "
    with client.responses.stream(input="Hello", **request) as stream:
        assert stream.get_final_response().output_text == "One two "


def test_a_conversation_is_made_paged_edited_and_deleted(client):
    conversations = client.conversations
    made = conversations.create(items=[user("One")], metadata={"topic": "gates"})
    conversations.items.create(made.id, items=[user("Two")])
    client.responses.create(conversation=made.id, input="Three", **saying("Four<|im_end|>"))
    client.chat.completions.create(
        messages=[user("Five")], **saying("Six<|im_end|>", {"conversation": made.id})
    )

    items = list(conversations.items.list(made.id, limit=2, order="asc"))
    assert [item.content[0].text for item in items] == ["One", "Two", "Three", "Four", "Five", "Six"]
    assert conversations.items.retrieve(items[3].id, conversation_id=made.id) == items[3]
    conversations.items.delete(items[0].id, conversation_id=made.id)
    assert len(list(conversations.items.list(made.id))) == 5
    conversations.update(made.id, metadata={"topic": "stiles"})
    assert conversations.retrieve(made.id).metadata == {"topic": "stiles"}
    assert conversations.delete(made.id).deleted
    with pytest.raises(openai.NotFoundError):
        conversations.retrieve(made.id)


def test_a_tool_call_and_its_result_are_valid_items(client):
    made, tools = client.conversations.create(), [{"type": "function", **LOOK}]
    (call,) = client.responses.create(conversation=made.id, input="Look", tools=tools, **saying(CALL)).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "A step."}
    client.responses.create(conversation=made.id, input=[result], tools=tools, **saying("Done<|im_end|>"))
    _, kept, output, _ = client.conversations.items.list(made.id, order="asc")
    assert (json.loads(kept.arguments), output.call_id) == ({"word": "stile"}, call.call_id)


def test_a_response_is_chained_listed_and_deleted(client):
    first = client.responses.create(input="One", **saying("Two<|im_end|>"))
    second = client.responses.create(input="Three", previous_response_id=first.id, **saying("Four<|im_end|>"))
    assert second.usage.input_tokens > first.usage.total_tokens
    assert next(iter(client.responses.input_items.list(second.id))).content[0].text == "Three"
    client.responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(second.id)


def test_a_background_response_is_cancelled(client):
    started = client.responses.create(input="Hello", background=True, **saying("Hi", step_ms=20))
    assert client.responses.cancel(started.id).status == "cancelled"
    assert eventually(lambda: client.responses.retrieve(started.id).status == "cancelled")


def test_refusals_arrive_as_the_sdks_own_errors(client, server):
    with pytest.raises(openai.BadRequestError) as wrong:
        client.chat.completions.create(messages=[user("Hello")], **saying("Hi", {"stop_regex": "("}))
    with pytest.raises(openai.BadRequestError) as full:
        client.chat.completions.create(messages=[user("word " * 9000)], **saying("Hi"))
    assert (wrong.value.param, full.value.code) == ("stop_regex", "context_length_exceeded")
    with server.openai(OTHER_KEY) as other, pytest.raises(openai.NotFoundError):
        other.conversations.retrieve(client.conversations.create().id)


def test_async_conversations_at_once_each_keep_their_own_turns(server):
    async def talk(client, word):
        made = await client.conversations.create()
        for _ in range(2):
            await client.responses.create(conversation=made.id, input=word, **saying(f"{word}!<|im_end|>"))
        return [item.content[0].text async for item in client.conversations.items.list(made.id, order="asc")]

    words = ["one", "two", "three", "four"]
    kept = run_async(server, lambda client: asyncio.gather(*(talk(client, word) for word in words)))
    assert kept == [[word, f"{word}!"] * 2 for word in words]


def test_an_async_stream_that_is_cancelled_ends_with_a_valid_event(server):
    async def cancel(client):
        stream = await client.responses.create(input="Hello", stream=True, **saying("Hi", step_ms=20))
        await client.responses.cancel((await anext(stream)).response.id)
        return [event async for event in stream][-1]

    last = run_async(server, cancel)
    assert (last.type, last.response.status) == ("response.incomplete", "cancelled")
