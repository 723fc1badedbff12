"""A looping thought is closed, and the answer comes from the engine that has the thought cached."""

import pytest

from tests.support.apis import ask_later, ended, loop_closed
from tests.support.processes import eventually
from tests.support.prompts import END
from tests.support.script import ids, looping
from tests.support.shapes import (
    BLOCK,
    LOOP_SPAN,
    SENTENCE,
    SLOPE,
    booked,
    cancel,
    logprobs,
    on,
    talking,
    text_of,
)
from tests.support.trajectories import Trajectory

MARKER, ANSWER = ids("</think>"), ids("It is 42.", END)
CLOSE = {"loop_in_reasoning": "close", "chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 1500}
VLLMS_OWN = {"max_pattern_size": 16, "min_pattern_size": 1, "min_count": 20}


def thinking(answer, **how):
    return looping(SENTENCE, answer, burst=5, step_ms=5, slope=SLOPE, **how)


def sequel_of(server, script):
    first = server.given(script)
    starts = server.events(script, "start")
    return next((start for start in starts if len(start["prompt"]) > len(first["prompt"])), None)


@pytest.mark.parametrize(
    ("api", "fields", "length"),
    [
        ("chat", {"stream": True}, LOOP_SPAN),
        ("responses", {}, LOOP_SPAN),
        ("chat", {"repetition_detection": VLLMS_OWN}, 20 * len(SENTENCE)),
    ],
    ids=["streamed", "whole", "found by vLLM"],
)
def test_the_model_answers_in_the_same_reply(shape, api, fields, length):
    trajectory, script, thought = Trajectory(shape.server), thinking(ANSWER), talking(length)
    answer = shape.ask(api, script, through=trajectory, cache_salt=script["tag"], **CLOSE, **fields)
    assert (answer.reasoning.strip(), answer.text) == (text_of(thought).strip(), "It is 42.")
    assert (answer.finish, answer.stop, loop_closed(api, answer)) == (*ended(api, "turn"), True)
    assert answer.tokens == length + 1 + len(ANSWER)

    first, sequel = shape.server.given(script), sequel_of(shape.server, script)
    assert sequel["prompt"] == first["prompt"] + thought + MARKER
    assert (sequel["engine"], sequel["cached"] >= length - BLOCK) == (first["engine"], True)
    (rollout,) = trajectory.rollouts()
    assert rollout["token_ids"] == sequel["prompt"] + ANSWER
    assert rollout["logprobs"][len(first["prompt"]) :] == [*logprobs(length), None, *logprobs(len(ANSWER))]
    assert shape.server.emitted(script, 2) < CLOSE["max_tokens"]


def test_a_cancel_reaches_the_answer(shape):
    server, script, headers = shape.server, thinking(ids("It"), then_step_ms=30), on(shape.engine)
    with shape.sending(script):
        running = ask_later(server, "chat", script, headers=headers, **CLOSE)
    eventually(lambda: sequel_of(server, script), 120)
    before = server.metrics()
    cancel(server, headers)
    answer = running.result()
    assert (answer.stop, loop_closed("chat", answer)) == ("cancelled", True)
    assert booked(server, before) == {shape.engine: (1, answer.tokens)}
    assert server.emitted(script, 2) < 1000
