"""Where the releases of vLLM differ, a feature either works or is refused with the reason."""

import pytest

from tests.support.apis import post, user
from tests.support.checkpoint import tokenizer
from tests.support.prompts import END
from tests.support.script import say
from tests.support.server import NAME
from tests.support.starts import TURNSTILE, last_words
from turnstile.launch import vllm_series

TOOL = {"type": "function", "name": "count_birds", "parameters": {"type": "object"}, "strict": False}
DECLARING = {"type": "additional_tools", "role": "developer", "tools": [TOOL]}


@pytest.mark.parametrize(
    ("stored", "sent"), [([], [DECLARING]), ([user("Q")], [DECLARING]), ([DECLARING], [])]
)
def test_a_declared_tool_is_offered_or_refused_and_never_lost(server, stored, sent):
    conversation = server.http.post("/v1/conversations", json={"items": stored}).json()["id"]
    script = say(END)
    response = post(server, "responses", script, messages=[*sent, user("R")], conversation=conversation)
    if vllm_series() >= (0, 35):
        assert "count_birds" in tokenizer().decode(server.given(script)["prompt"])
    else:
        assert (response.status_code, "needs vLLM 0.35" in response.text) == (400, True)


@pytest.mark.skipif(vllm_series() >= (0, 34), reason="The CPU plugin runs on this vLLM")
def test_the_cpu_plugin_says_which_vllm_it_needs(tmp_path):
    assert last_words(tmp_path, TURNSTILE) == (
        "turnstile: vLLM has found no accelerator, and Turnstile's CPU plugin needs vLLM 0.34 or later."
    )


@pytest.mark.skipif(vllm_series() < (0, 34), reason="The CPU plugin needs vLLM 0.34")
class TestOnTheCpuPlugin:
    def test_the_cpu_plugin_says_once_that_it_is_on(self, real_server):
        assert real_server.log.count("CPU plugin is on") == 1

    def test_a_real_model_stops_with_as_many_stop_ids_as_a_caller_may_give(self, real_server):
        reply = real_server.openai().chat.completions.create(
            model=NAME,
            messages=[user("What is the capital of France?")],
            temperature=0,
            stop=".",
            extra_body={"stop_token_ids": list(range(40000, 40128)), "min_tokens": 2},
        )
        assert reply.choices[0].message.content == "The capital of France is Paris"
