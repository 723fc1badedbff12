"""Stops on a reasoning model, and an operator's default stop."""

import pytest

from tests.support.apis import ask, ended
from tests.support.script import ids, say

THOUGHT = ("Q", ":", " hmm", "</think>")


@pytest.mark.parametrize("fields", [{"stop": "Q:"}, {"stop_regex": "[A-Z]:"}])
@pytest.mark.parametrize("burst", [1, 3])
def test_a_callers_stops_wait_for_the_answer(tuned, chat_api, stream, fields, burst):
    answer = ask(tuned, chat_api, say(*THOUGHT, "42 ", "Q:", burst=burst), stream=stream, **fields)
    assert (answer.reasoning, answer.text) == ("Q: hmm", "42 ")
    assert (answer.finish, answer.stop) == ended(chat_api, "stop", "Q:")


def test_a_stop_id_waits_too_yet_grammars_still_mask_it(tuned, stream):
    (colon,) = ids(":")
    script = say(*THOUGHT, "42", colon, "!")
    answer = ask(tuned, "chat", script, stream=stream, stop_token_ids=[colon])
    assert (answer.reasoning, answer.text, answer.stop) == ("Q: hmm", "42", colon)
    assert colon in tuned.given(script)["masked_ids"]


@pytest.mark.parametrize(
    ("pieces", "fields", "text", "stop"),
    [
        ([*THOUGHT, "42"], {"stop": "hmm", "stop_in_reasoning": True}, "", "hmm"),
        ([*THOUGHT, "42"], {"stop": "</think>"}, "", "</think>"),
        ([*THOUGHT, "42"], {"stop_token_ids": ids("</think>")}, "", ids("</think>")[0]),
        ([*THOUGHT, "42", "Q:"], {"stop": "Q:", "include_reasoning": False}, "42", "Q:"),
        ([*THOUGHT, "\n\n", "42", "\n", "43"], {"stop": "\n"}, "42", "\n"),
        (["42", "Q:"], {"stop": "Q:", "chat_template_kwargs": {"enable_thinking": False}}, "42", "Q:"),
    ],
    ids=["asked to", "closing marker", "closing id", "hidden thought", "blank after a thought", "no thought"],
)
def test_where_the_answer_begins(tuned, stream, pieces, fields, text, stop):
    answer = ask(tuned, "chat", say(*pieces), stream=stream, **fields)
    assert (answer.text.strip(), answer.stop) == (text, stop)


def test_the_models_end_of_turn_does_not_wait(tuned):
    answer = ask(tuned, "chat", say("hmm", "<|im_end|>", "more"), stop="Q:")
    assert (answer.reasoning, answer.finish, answer.stop) == ("hmm", "stop", None)


@pytest.mark.parametrize("fields", [{}, {"stop": "never"}])
def test_an_operators_stop_stands_beside_the_callers(tuned, fields):
    answer = ask(tuned, "completions", say("a FULL STOP b"), **fields)
    assert (answer.text, answer.stop) == ("a ", "FULL STOP")


def test_an_operators_stop_waits_for_the_answer_too(tuned):
    answer = ask(tuned, "chat", say("a FULL STOP b", "</think>", "c FULL STOP d"))
    assert (answer.reasoning, answer.text, answer.stop) == ("a FULL STOP b", "c ", "FULL STOP")


def test_of_two_stops_that_end_together_the_callers_beats_the_operators(tuned):
    answer = ask(tuned, "completions", say("a FULL STOP b"), stop="STOP")
    assert (answer.text, answer.stop) == ("a FULL ", "STOP")


def test_on_a_raw_completion_a_stop_fires_inside_a_thought(tuned):
    answer = ask(tuned, "completions", say("<think>", *THOUGHT, "42"), stop="hmm")
    assert (answer.text, answer.stop) == ("<think>Q: ", "hmm")
