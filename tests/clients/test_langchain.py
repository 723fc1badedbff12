"""LangChain's ChatOpenAI."""

import pytest

from tests.support.checkpoint import tokenizer
from tests.support.script import say
from tests.support.server import KEY, NAME


@pytest.fixture
def chat(server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")  # The first of the variables that it consults.
    from langchain_openai import ChatOpenAI

    def make(script, fields=None, **options):
        body = {"vllm_xargs": script, **(fields or {})}
        return ChatOpenAI(
            model=NAME, base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, extra_body=body, **options
        )

    return make


def test_a_stop_ends_the_reply_whole_and_streamed(chat):
    model = chat(say("Action: look\nObservation: made up"))
    reply = model.invoke("Hello", stop=["\nObservation:"])
    streamed = "".join(chunk.text for chunk in model.stream("Hello", stop=["\nObservation:"]))
    assert (reply.text, streamed, reply.response_metadata["finish_reason"]) == (
        "Action: look",
        reply.text,
        "stop",
    )


def test_a_resent_tool_call_is_known_again_and_keeps_its_sampled_ids(chat, server):
    def look(word: str) -> str:
        """Looks a word up."""

    fields = {"history": {"tokens": "sampled"}}
    first = say('<tool_call>{"name":"look",  "arguments":{"word":"stile"}}</tool_call><|im_end|>')
    second = say("A step.<|im_end|>")
    reply = chat(first, fields).bind_tools([look]).invoke([("user", "What is a stile?")])
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "A step."}
    chat(second, fields).bind_tools([look]).invoke([("user", "What is a stile?"), reply, result])
    sampled = server.given(first)["prompt"] + first["say"]
    assert server.given(second)["prompt"][: len(sampled)] == sampled


def test_server_side_history_works_through_previous_response_id(chat, server):
    options, script = {"use_previous_response_id": True}, say("Four<|im_end|>")
    reply = chat(say("Two<|im_end|>"), **options).invoke([("user", "One")])
    # LangChain sends only what follows the reply, so "One" can come from nowhere but the store.
    assert chat(script, **options).invoke([reply, ("user", "Three")]).text == "Four"
    assert "One<|im_end|>\n<|im_start|>assistant\nTwo<|im_end|>" in tokenizer().decode(
        server.given(script)["prompt"]
    )
