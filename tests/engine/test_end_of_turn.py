"""The model's own end of turn, on a ChatML checkpoint whose every file names the wrong EOS."""

import pytest

from tests.support.apis import ask, assistant, ended, user
from tests.support.prompts import END, EOS, GLM, TOOLS, prompt_for
from tests.support.script import ids, say, spelled
from turnstile.templates import SHIPPED

SWITCHED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ closer or '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CALL_IN_ITS_OWN_MESSAGE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call><|im_end|>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("marker", [END, EOS])
def test_the_templates_terminator_and_the_checkpoints_eos_both_end_a_turn(server, chat_api, stream, marker):
    answer = ask(server, chat_api, say("A", marker, "B"), stream=stream, stop="never")
    assert (answer.text, answer.tokens, answer.finish, answer.stop) == ("A", 2, *ended(chat_api, "turn"))


def test_the_engine_is_given_the_ids(server):
    script = say("A", END)
    ask(server, "chat", script)
    assert set(ids(END)) <= set(server.given(script)["stop_ids"])
    assert server.emitted(script) <= 3  # The next step is scheduled before the marker is seen.


def test_a_reply_that_quotes_a_real_marker_goes_on(server, stream):
    assert ask(server, "chat", say(*spelled(END), "!", END), stream=stream).text == f"{END}!"


def test_a_raw_completion_has_no_turn_to_end(server):
    assert ask(server, "completions", say("A", END, "B", EOS, "C")).text == "AB"


def test_ignore_eos_turns_it_off(server):
    assert ask(server, "chat", say("A", END, "B", EOS, "C"), ignore_eos=True, max_tokens=5).text == "ABC"


@pytest.mark.parametrize(
    ("template", "arguments", "pieces"),
    [
        (GLM, {}, ["A", "<|user|>", "B"]),
        (SHIPPED["alpaca"].read_text(), {}, ["A", "\n\n### Instruction:", "\nB"]),
        (SWITCHED, {"closer": "</s>"}, ["A", "</s>", "B"]),
        (SWITCHED, {"closer": "<|over|>"}, ["A", "<|over|>", "B"]),
        (SWITCHED, {"closer": "</s>"}, [END, "A", "</s>"]),
    ],
    ids=["opener", "plain text", "by argument", "spelled out", "not the default's"],
)
def test_a_requests_own_template_gets_its_own_answer(server, stream, template, arguments, pieces):
    answer = ask(
        server, "chat", say(*pieces), stream=stream, chat_template=template, chat_template_kwargs=arguments
    )
    assert (answer.text, answer.finish, answer.stop) == ("A", "stop", None)


def test_a_marker_that_the_template_writes_before_a_call_does_not_lose_the_call(server):
    script = say(END, '<tool_call>{"name": "look", "arguments": {}}</tool_call>', EOS)
    answer = ask(server, "chat", script, tools=TOOLS, chat_template=CALL_IN_ITS_OWN_MESSAGE)
    (call,) = answer.events[0]["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], answer.finish) == ("look", "tool_calls")
    assert not set(ids(END)) & set(server.given(script)["stop_ids"])


def test_the_profile_is_served_and_logged_with_its_sources(server):
    profile = server.http.get("/v1/turnstile/profile").json()
    assert {marker["text"]: marker["sources"] for marker in profile["end_of_turn"]} == {
        END: ["template"],
        EOS: ["tokenizer", "config", "generation_config"],
    }
    assert profile["closer"] == {"value": f"{END}\n", "source": "template"}
    assert f"A turn ends at '{END}' (id 2; template)" in server.log


def test_the_profile_lists_what_is_removed_from_the_end_of_a_resent_reply(server):
    leftovers = server.http.get("/v1/turnstile/profile").json()["leftovers"]
    assert {END, EOS} <= set(leftovers)
    prompts = [prompt_for(server, [user("Q"), assistant(f"A{end}"), user("R")]) for end in ("", *leftovers)]
    assert prompts[1:] == prompts[:1] * len(leftovers)


def test_an_operator_overrides_a_fact(tuned):
    assert tuned.http.get("/v1/turnstile/profile").json()["prints_date"] == {
        "value": True,
        "source": "settings",
    }
