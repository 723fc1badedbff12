"""A stored reply that was cut goes on where it broke off, wherever that was."""

import json

import pytest

from tests.engine.test_endings import CALLS, TOOLS
from tests.support.apis import ask, assistant, user
from tests.support.checkpoint import prompt_ids, tokenizer
from tests.support.prompts import END, next_turn, prompt_for
from tests.support.script import ids, say

THOUGHT = "Let me think it over."
CALL = CALLS["hermes"].replace("WORDS", "a barn owl")
WHOLE = ids("<think>", THOUGHT, "</think>", "One moment.", CALL, CALL.replace("barn", "snowy"))
CANONICAL = {"history": {"tokens": "canonical"}}


@pytest.fixture(params=["chat", "responses"])
def stored_api(request):
    return request.param


class Talk:
    def __init__(self, server, api, **fields):
        self.server, self.api, self.client = server, api, server.openai()
        self.conversation = self.client.conversations.create().id
        self.fields = {"conversation": self.conversation, "tools": TOOLS[api], **fields}

    def turn(self, tokens, **fields):
        """The prompt that the engine got, and the answer."""
        script = say(*tokens, step_ms=2)
        answer = ask(self.server, self.api, script, max_tokens=len(tokens), **self.fields | fields)
        return self.server.given(script)["prompt"], answer

    def go_on(self, tokens, **fields):
        return self.turn(tokens, messages=[], continue_final_message=True, **fields)

    def items(self):
        return list(self.client.conversations.items.list(self.conversation, order="asc"))

    def stored(self):
        return [
            (item.type, item.arguments if item.type == "function_call" else item.content[0].text, item.status)
            for item in self.items()[1:]
        ]


STORED = [
    ("reasoning", THOUGHT, "completed"),
    ("message", "One moment.", "completed"),
    ("function_call", '{"word": "a barn owl"}', "completed"),
    ("function_call", '{"word": "a snowy owl"}', "completed"),
]


def after(text):
    """How many tokens of the whole reply it takes to have written `text`."""
    return next(count for count in range(len(WHOLE)) if text in tokenizer().decode(WHOLE[:count]))


@pytest.mark.parametrize("written", ["<think>", "Let me", "</think>", "One", '{"name', "a barn", "a snowy"])
@pytest.mark.parametrize("streams", [(False, False), (True, True), (False, True), (True, False)])
def test_the_prompt_is_the_last_one_and_the_text_so_far(tuned, stored_api, streams, written):
    talk, cut = Talk(tuned, stored_api, **CANONICAL), after(written)
    first, begun = talk.turn(WHOLE[:cut], stream=streams[0])
    second, rest = talk.go_on([*WHOLE[cut:], *ids(END)], stream=streams[1])
    assert second == first + WHOLE[:cut]
    assert begun.reasoning + rest.reasoning == THOUGHT
    assert begun.text.partition("<tool_call>")[0] + rest.text == "One moment."
    assert rest.finish == {"chat": "tool_calls", "responses": "completed"}[stored_api]
    assert talk.stored() == STORED


def test_the_client_gets_a_cut_call_whole_and_a_finished_one_only_once(tuned):
    talk, cut = Talk(tuned, "chat"), after("a snowy")
    talk.turn(WHOLE[:cut], stream=True)
    _, rest = talk.go_on([*WHOLE[cut:], *ids(END)])
    (call,) = rest.events[0]["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"word": "a snowy owl"}
    assert talk.items()[-1].call_id == call["id"]


@pytest.mark.parametrize("tokens", ["canonical", "sampled"])
def test_a_reply_can_be_cut_again_and_again_and_then_followed(tuned, stored_api, stream, tokens):
    talk = Talk(tuned, stored_api, stream=stream, history={"tokens": tokens})
    before = tuned.metric("turnstile_history_fallbacks_total")
    whole = ids("<think>", "hel", "lo", " there", "</think>", "hel", "lo", " again", END)
    first, _ = talk.turn(whole[:1])
    for count in range(1, len(whole)):
        prompt, _ = talk.go_on(whole[count : count + 1])
        written = whole[:count] if tokens == "sampled" else ids(tokenizer().decode(whole[:count]))
        assert prompt == first + written
    assert talk.stored() == [
        ("reasoning", "hello there", "completed"),
        ("message", "hello again", "completed"),
    ]
    following, _ = talk.turn(ids(END), messages=[user("R")])
    assert (following[: len(first) + len(whole)] == first + whole) == (tokens == "sampled")
    assert tuned.metric("turnstile_history_fallbacks_total") == before


def test_a_chain_of_responses_is_continued_in_the_same_way(tuned, stream):
    talk, cut = Talk(tuned, "responses", conversation=None, stream=stream, **CANONICAL), after("Let me")
    first, begun = talk.turn(WHOLE[:cut])
    second, rest = talk.go_on(ids(" see.", "</think>", "A", END), previous_response_id=begun.id)
    assert (second, rest.reasoning, rest.text) == (first + WHOLE[:cut], " see.", "A")
    shown = {"chat_template_kwargs": {"show_reasoning": True}}
    third, _ = talk.turn(ids(END), messages=[user("R")], previous_response_id=rest.id, **shown)
    assert f"assistant\n<think>Let me see.</think>A{END}" in tokenizer().decode(third)


def test_without_a_parser_the_template_adds_nothing_to_a_cut_thought(server):
    closing = "{% if m.role == 'assistant' %}<think></think>{% endif %}"
    template = (
        f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{closing}{{{{ m.content | trim }}}}{END}"
    )
    template += "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    talk, written = Talk(server, "chat", tools=None, chat_template=template), ids("<think>", "Let me", "\n")
    first, _ = talk.turn(written)
    assert talk.go_on(ids("see", END))[0] == first + written
    assert talk.stored() == [("message", "<think>Let me\nsee", "completed")]


@pytest.mark.parametrize("stop_words", ["keep", "drop"])
def test_earlier_replies_stay_under_the_policy_that_they_had(server, stored_api, stop_words):
    talk = Talk(server, stored_api, tools=None, history={"stop_words": stop_words}, stop="STOP")
    before = server.metric("turnstile_history_fallbacks_total")
    talk.turn(ids("A", "STOP"))
    first, _ = talk.turn(ids("So", " far"))
    assert talk.go_on(ids(END))[0] == first + ids("So", " far")
    assert server.metric("turnstile_history_fallbacks_total") == before


def test_a_template_that_demands_alternating_roles_gets_both_questions(server, stream):
    template = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Roles must alternate.') }}{% endif %}{{ m.content }}</s>{% endfor %}"
    )
    talk = Talk(server, "chat", stream=stream, tools=None, chat_template=template)
    ask(server, "chat", say(step_ms=200), max_time=1e-6, **talk.fields)
    assert talk.turn(ids("A", "</s>"), messages=[user("R")])[0] == ids("Hello\n\nR</s>")


def test_a_stop_after_the_continued_call_leaves_it_finished(tuned, stream):
    talk, cut = Talk(tuned, "chat", stream=stream), after("a barn")
    talk.turn(WHOLE[:cut])
    assert talk.go_on(WHOLE[cut:], stop="</tool_call>")[1].finish == "tool_calls"
    assert talk.stored() == STORED[:3]


@pytest.mark.parametrize("written", [None, "Let me"])
def test_a_reply_cut_before_its_answer_is_no_turn_in_the_next_prompt(tuned, stored_api, stream, written):
    talk = Talk(tuned, stored_api, stream=stream, tools=None, **CANONICAL)
    if written:
        talk.turn(WHOLE[: after(written)])
    else:
        ask(tuned, stored_api, say(step_ms=200), max_time=1e-6, **talk.fields)
    given = prompt_for(tuned, [user("R")], stored_api, "</think>", "A", END, **talk.fields)
    assert given == prompt_ids([user("Hello"), user("R")])
    given = prompt_for(tuned, [user("S")], stored_api, **talk.fields)
    assert given == prompt_ids([user("Hello"), user("R"), assistant("A"), user("S")])


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("written", ["<think>", "Let me", "</think>"])
def test_resent_items_that_were_cut_before_the_answer_are_no_turn_either(tuned, written, store):
    talk = Talk(tuned, "responses", tools=None, **CANONICAL)
    talk.turn(WHOLE[: after(written)])
    resent = [*(item.to_dict() for item in talk.items()), user("R")]
    given = prompt_for(tuned, None, "responses", input=resent, store=store, **CANONICAL)
    assert given == prompt_ids([user("Hello"), user("R")])


def test_a_thought_whose_text_is_gone_is_begun_afresh_and_replaced(tuned, stored_api):
    talk = Talk(tuned, stored_api, tools=None, **CANONICAL)
    first, _ = talk.turn(ids("<think>", "First I add"))
    added = talk.client.conversations.items.create(talk.conversation, items=[user("Oops")])
    talk.client.conversations.items.delete(added.data[0].id, conversation_id=talk.conversation)
    assert talk.go_on(ids("<think>", "Now"))[0] == first
    assert talk.go_on(ids(" then", "</think>", "A", END))[1].reasoning == " then"
    assert talk.stored() == [("reasoning", "Now then", "completed"), ("message", "A", "completed")]


def test_a_reply_cut_before_its_first_token_is_begun_afresh(server, stored_api, stream):
    talk = Talk(server, stored_api, stream=stream, tools=None)
    ask(server, stored_api, say(step_ms=200), max_time=1e-6, **talk.fields)
    assert talk.go_on(ids("A", END))[0] == prompt_ids([user("Hello")])
    assert talk.stored() == [("message", "A", "completed")]


def test_deleting_an_item_of_a_continued_reply_deletes_the_cut_text_too(tuned):
    talk = Talk(tuned, "chat")
    talk.turn(ids("<think>", "a secret"))
    talk.go_on(ids(" thought", "</think>", "An"))
    talk.client.conversations.items.delete(talk.items()[1].id, conversation_id=talk.conversation)
    assert talk.stored() == [("message", "An", "incomplete")]
    assert "secret" not in tokenizer().decode(talk.go_on(ids("swer", END))[0])


def test_under_sampled_a_reply_that_was_cut_while_thinking_stays(tuned, stored_api, stream):
    talk, written = Talk(tuned, stored_api, stream=stream, tools=None), ids("<think>", "hel", "lo")
    first, _ = talk.turn(written)
    assert talk.turn(ids(END), messages=[user("R")])[0] == first + written + next_turn("R")


def test_a_stop_is_looked_for_only_in_the_new_text(server, stored_api):
    talk = Talk(server, stored_api, tools=None)
    talk.turn(ids("A", "ST"))
    _, rest = talk.go_on(ids("OP", "B", "STOP", "C"), stop="STOP")
    assert (rest.text, rest.stop) == ("OPB", "STOP")
    assert talk.stored() == [("message", "ASTOPB", "completed")]


def test_a_reply_that_began_with_the_callers_words_is_left_open_by_the_template(server):
    talk = Talk(server, "chat", tools=None)
    talk.turn(ids(" upon"), messages=[user("Q"), assistant("Once")], continue_final_message=True)
    given, rest = talk.go_on(ids(" a time", END))
    assert given == prompt_ids([user("Q"), assistant("Once upon")], continue_final_message=True)
    assert (rest.text, talk.stored()) == (" a time", [("message", "Once upon a time", "completed")])
