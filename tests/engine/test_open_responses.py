"""Every response and event is valid for Open Responses and for OpenAI's SDK at once."""

import pytest

from tests.support.apis import ask
from tests.support.items import calling, function
from tests.support.live import Running
from tests.support.open_responses import assert_conforms
from tests.support.prompts import END
from tests.support.script import say

THOUGHT = "<think>Plan.</think>"
CASES = {
    "text": ("Hi.", {}),
    "a call": ("Looking." + calling(word="owl"), {"tools": [function("look")]}),
    "cut": ("One two three", {"max_tokens": 6}),
    "cut while thinking": ("", {"max_tokens": 2}),
    "logprobs": ("Hi é.", {"include": ["message.output_text.logprobs"], "top_logprobs": 2}),
    "sealed": ("Hi.", {"include": ["reasoning.encrypted_content"], "store": False}),
    "options": (
        "Hi.",
        {"instructions": "Be brief.", "reasoning": {"effort": "low"}, "text": {"verbosity": "low"}},
    ),
    "a format": ("Hi.", {"text": {"format": {"type": "text"}}, "metadata": {"a": "b"}}),
    "in the background": ("Hi.", {"background": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_responses_and_events_conform(tuned, case, stream):
    said, fields = CASES[case]
    answer = ask(tuned, "responses", say(THOUGHT, said, END), stream=stream, **fields)
    assert answer.error is None
    stored = [tuned.http.get(f"/v1/responses/{answer.id}").json()] if fields.get("store", True) else []
    assert_conforms(*answer.events, *stored)


def test_only_a_completed_response_says_when_it_was(server):
    whole, cut = (ask(server, "responses", say("A B", END), max_tokens=n).events[0] for n in (9, 1))
    assert (whole["completed_at"] >= whole["created_at"], cut["completed_at"]) == (True, None)


def test_so_do_a_cancel_and_an_error(server):
    running = Running(server, "responses", stream=True)
    running.entry()
    failed = ask(server, "responses", say(), stream=True, logit_bias={"9999999": 1})
    assert failed.error
    assert_conforms(*running.cancel().events, *failed.events)


def test_where_the_schema_and_the_sdk_disagree_a_response_is_as_the_sdk_wants_it(tuned):
    text_format = {"type": "json_schema", "name": "any", "schema": {"type": "object"}, "strict": True}
    response = tuned.openai().responses.create(
        input="Q",
        max_output_tokens=1,
        reasoning={"effort": "minimal"},
        text={"format": text_format},
        extra_body={"vllm_xargs": say("<think>")},
    )
    assert (response.text.format.schema_, response.reasoning.effort) == (text_format["schema"], "minimal")
