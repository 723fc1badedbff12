"""`loop_in_reasoning: "close"`: a thought that loops is ended, and the model answers."""

import json
from uuid import uuid4

import anthropic
import pytest

from tests.support.apis import (
    PATHS,
    ask,
    ask_later,
    assistant,
    ended,
    events_of,
    loop_closed,
    post,
    request_body,
    user,
)
from tests.support.checkpoint import tokenizer
from tests.support.live import ENDLESS
from tests.support.open_responses import assert_conforms
from tests.support.processes import eventually
from tests.support.prompts import END, TOOLS, next_turn, prompt_for
from tests.support.script import ids, looping, say
from tests.support.server import KEY, NAME
from tests.support.sockets import raw_request
from tests.support.trajectories import Trajectory

THOUGHT = ids(" Wait, let me check that again.")
(MARKER,) = ids("</think>")
ANSWER = ids("It is 42.", END)
CLOSE = {"loop_in_reasoning": "close", "loop_guard": True}
"""This server's operator has loops only counted."""
CUT = ("length", "repetition_detected")


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(tuned):
    yield
    eventually(lambda: not any(tuned.http.get("/tables").json().values()))
    eventually(lambda: not tuned.metric("vllm:num_requests_running"))


def closing(server, api, script, **fields):
    return ask(server, api, script, **{"max_tokens": ENDLESS, **CLOSE, **fields})


def paced(thought, answer, burst=64, **how):
    """As `looping`, but too slow for the engine to reach its budget before an abort reaches the engine."""
    return looping(thought, answer, burst=burst, step_ms=burst // 6, then_step_ms=0, **how)


def sent(server, script, count=2):
    """What the engine was given, once it has had so many requests for the script."""
    eventually(lambda: len(server.events(script, "start")) >= count)
    return server.events(script, "start")


def so_far(server, script):
    """The thought and the marker, as the engine was given them the second time."""
    first, second = (request["prompt"] for request in sent(server, script))
    assert second[: len(first)] == first
    return second[len(first) :]


@pytest.fixture(scope="module")
def length(tuned):
    """Of `THOUGHT`, when the guard finds that it loops."""
    return closing(tuned, "chat", looping(THOUGHT, ANSWER), loop_in_reasoning="cut").tokens


@pytest.mark.parametrize("burst", [1, 61])
def test_the_model_answers_in_the_same_reply(tuned, length, chat_api, stream, burst):
    script = paced(THOUGHT, ANSWER, burst=burst)
    answer = closing(tuned, chat_api, script, stream=stream)
    thought = (THOUGHT * length)[:length]
    assert so_far(tuned, script) == [*thought, MARKER]
    assert (answer.reasoning.strip(), answer.text) == (tokenizer().decode(thought).strip(), "It is 42.")
    assert (answer.finish, answer.stop) == ended(chat_api, "turn")
    assert (answer.tokens, loop_closed(chat_api, answer)) == (length + 1 + len(ANSWER), True)
    assert tuned.emitted(script, 2) < ENDLESS


def test_a_reply_that_does_not_loop_says_nothing_of_it(tuned, chat_api, stream):
    answer = closing(tuned, chat_api, say(*THOUGHT, MARKER, *ANSWER), stream=stream)
    assert (answer.text, "loop_closed" in json.dumps(answer.events)) == ("It is 42.", False)


def test_usage_and_metrics_count_one_request(tuned, length, stream):
    before, script = tuned.metrics(), looping(THOUGHT, ANSWER, burst=1)
    usage = closing(tuned, "chat", script, stream=stream, cache_salt=uuid4().hex).events[-1]["usage"]
    first, second = sent(tuned, script)
    assert second["cached"] > length / 2
    assert usage["prompt_tokens"] == len(first["prompt"])
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert usage["completion_tokens_details"]["reasoning_tokens"] == length
    after = tuned.metrics()
    expected = {
        "turnstile_loops_closed_total": 1,
        "turnstile_loops_total": 1,
        "turnstile_endings_total": 1,
        "turnstile_aborts_total": 0,
        "turnstile_prompt_cached_ratio_count": 1,
        "vllm:request_success_total": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:prompt_tokens_total": usage["prompt_tokens"],
        "vllm:generation_tokens_total": usage["completion_tokens"],
    }
    assert {name: after(name) - before(name) for name in expected} == expected
    assert after("vllm:request_queue_time_seconds_sum") >= before("vllm:request_queue_time_seconds_sum")


def test_each_choice_is_closed_by_itself_and_keeps_its_seed(tuned, stream):
    script = looping(THOUGHT, ANSWER, say_1=[*THOUGHT, MARKER, *ids("No loop.", END)])
    events = closing(tuned, "chat", script, stream=stream, n=3, seed=7, temperature=0.5).events
    texts, closed = ["", "", ""], set()
    for choice in (choice for event in events for choice in event["choices"]):
        texts[choice["index"]] += (choice.get("message") or choice["delta"]).get("content") or ""
        closed |= {choice["index"]} if choice.get("loop_closed") else set()
    assert (texts, closed) == (["It is 42.", "No loop.", "It is 42."], {0, 2})
    again = [request["params"] for request in sent(tuned, script, 5) if MARKER in request["prompt"]]
    assert sorted((params["seed"], params["temperature"]) for params in again) == [(7, 0.5), (9, 0.5)]


def test_vllms_own_loop_detection_closes_too(tuned, stream):
    detection = {"max_pattern_size": 16, "min_pattern_size": 1, "min_count": 5}
    script = looping(THOUGHT, ANSWER, burst=1)
    answer = closing(tuned, "chat", script, stream=stream, loop_guard=None, repetition_detection=detection)
    assert (answer.text, so_far(tuned, script)) == ("It is 42.", [*THOUGHT * 5, MARKER])


# What is cut as without it


@pytest.mark.parametrize(
    ("opening", "cycle", "fields"),
    [
        ([], THOUGHT, {"loop_in_reasoning": None}),
        ([], THOUGHT, {"loop_in_reasoning": "cut"}),
        ([*THOUGHT, MARKER], THOUGHT, {}),
        ([*THOUGHT, MARKER], ids("\n"), {}),
        ([*THOUGHT, *ids("<tool_call>")], THOUGHT, {}),
        ([], THOUGHT, {"chat_template_kwargs": {"enable_thinking": False}}),
        ([], THOUGHT, {"structured_outputs": {"regex": "[A-Za-z,. ]*"}, "include_reasoning": False}),
        ([], THOUGHT, {"kv_transfer_params": {"do_remote_decode": True}}),
    ],
    ids=[
        "by default",
        "asked",
        "answer",
        "blank answer",
        "call",
        "no thinking",
        "grammar over the thought",
        "prefill leg",
    ],
)
def test_a_loop_is_cut(tuned, opening, cycle, fields):
    script = looping([*opening, *cycle * (2000 // len(cycle))], ANSWER)
    answer = closing(tuned, "chat", script, **fields)
    assert ((answer.finish, answer.stop), loop_closed("chat", answer)) == (CUT, False)
    assert len(tuned.events(script, "start")) == 1


def test_a_loop_after_a_prefill_is_in_the_answer(tuned):
    answer = closing(tuned, "messages", looping(THOUGHT, ANSWER), messages=[user("Q"), assistant("Well,")])
    assert (answer.finish, answer.reasoning, loop_closed("messages", answer)) == ("max_tokens", "", False)


def test_with_no_reasoning_parser_a_loop_is_cut(server, chat_api, stream):
    answer = closing(server, chat_api, looping(THOUGHT, ANSWER), stream=stream)
    assert (answer.finish, answer.stop) == ended(chat_api, "repetition_detected")


@pytest.mark.parametrize("guard", [None, False], ids=["counted", "off"])
def test_a_loop_that_would_not_be_cut_is_not_closed(tuned, guard):
    answer = closing(tuned, "chat", looping(THOUGHT, ANSWER), loop_guard=guard, max_tokens=1500)
    assert (answer.tokens, answer.stop, loop_closed("chat", answer)) == (1500, None, False)


@pytest.mark.parametrize("opening", [[], ids("<think>")], ids=["in the answer", "in a new thought"])
def test_a_second_loop_is_cut_once_it_is_as_long(tuned, length, stream, opening):
    script = paced(THOUGHT, [*opening, *THOUGHT * 300], then_burst=64)
    answer = closing(tuned, "chat", script, stream=stream)
    assert ((answer.finish, answer.stop), loop_closed("chat", answer)) == (CUT, True)
    assert 2 * length < answer.tokens < 2 * length + 64
    assert tuned.emitted(script, 2) < ENDLESS


@pytest.mark.parametrize(("spare", "text"), [(0, None), (1, None), (2, "It"), (3, "It is")])
@pytest.mark.parametrize("limit", ["budget", "context"])
def test_the_marker_and_the_answer_count_against_the_limit(tuned, length, limit, spare, text):
    fields = {"max_tokens": length + spare}
    if limit == "context":
        words = 8192 - length - spare - len(prompt_for(tuned, [user("")]))
        fields = {"max_tokens": None, "messages": [user(" word" * words)]}
    answer = closing(tuned, "chat", looping(THOUGHT, ANSWER), **fields)
    if text:
        assert (answer.text, answer.tokens, answer.finish, answer.stop) == (
            text,
            length + spare,
            "length",
            None,
        )
    else:
        assert (answer.text, answer.tokens, (answer.finish, answer.stop)) == ("", length, CUT)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATHS["completions"], {"prompt": "Hi"}),
        (PATHS["chat"], {"messages": [user("Hi")], "use_beam_search": True}),
        (PATHS["chat"] + "/batch", {"messages": [[user("Hi")]]}),
        (PATHS["chat"], {"messages": [user("Hi")], "loop_in_reasoning": "open"}),
    ],
)
def test_where_it_cannot_be_honoured_it_is_refused(tuned, path, body):
    refused = tuned.http.post(path, json={"model": NAME, "loop_in_reasoning": "close", **body})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "loop_in_reasoning")


# The rest of the request


@pytest.mark.parametrize(
    ("fields", "text", "stop"),
    [
        ({"stop": ["check", "42"]}, "It is ", "42"),
        ({"stop": "42", "stop_in_reasoning": True}, "It is ", "42"),
        ({"stop_token_ids": ids(".")}, "It is 42", ids(".")[0]),
        ({"stop": "</think>"}, "", "</think>"),
        ({"stop_token_ids": [MARKER]}, "", MARKER),
    ],
)
def test_stops_fire_as_if_the_model_had_closed_the_thought(tuned, stream, fields, text, stop):
    script = paced(THOUGHT, ANSWER)
    answer = closing(tuned, "chat", script, stream=stream, **fields)
    assert (answer.text, answer.finish, answer.stop, loop_closed("chat", answer)) == (
        text,
        "stop",
        stop,
        True,
    )
    assert tuned.emitted(script, 2 if text else 1) < ENDLESS


@pytest.mark.parametrize("burst", [1, 61])
def test_logprobs_stay_beside_their_tokens(tuned, length, stream, burst):
    script, asked = looping(THOUGHT, ANSWER, burst=burst, slope=1), {"logprobs": True, "top_logprobs": 1}
    events = closing(tuned, "chat", script, stream=stream, return_token_ids=True, **asked).events
    choices = [choice for event in events for choice in event["choices"]]
    entries = [entry for choice in choices for entry in (choice["logprobs"] or {}).get("content", ())]
    tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
    assert tokens == [*so_far(tuned, script), *ANSWER]
    assert [entry["token"] for entry in entries] == [tokenizer().decode(token) for token in tokens]
    thought, answer = ([-0.5 - place for place in range(count)] for count in (length, len(ANSWER)))
    assert [entry["logprob"] for entry in entries] == [*thought, 0, *answer]
    assert [(top["token"], top["logprob"]) for top in entries[length]["top_logprobs"]] == [("</think>", 0)]


def test_what_the_first_request_has_used_up_is_not_asked_for_again(tuned, length):
    script, transfer = looping(THOUGHT, ANSWER), {"do_remote_prefill": True}
    fields = {"max_tokens": 3000, "min_tokens": 100, "prompt_logprobs": 0, "kv_transfer_params": transfer}
    assert closing(tuned, "chat", script, **fields).text == "It is 42."
    first, second = (
        [*map(request["params"].get, ("max_tokens", "min_tokens", "prompt_logprobs")), request["transfer"]]
        for request in sent(tuned, script)
    )
    assert (first, second) == ([3000, 100, 0, transfer], [3000 - length - 1, 0, None, None])


@pytest.mark.parametrize(("said", "fits"), [('{"n": 42}', True), ("It is 42.", False)])
def test_a_grammar_binds_the_answer(tuned, said, fits):
    """The scripted worker ignores the grammar's mask, so the scheduler fails a reply that breaks it."""
    schema = {"name": "number", "schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    form = {"type": "json_schema", "json_schema": schema}
    script = looping(THOUGHT, ids(said, END))
    response = post(tuned, "chat", script, max_tokens=ENDLESS, response_format=form, **CLOSE)
    assert (response.is_success, len(sent(tuned, script))) == (fits, 2)
    assert not fits or response.json()["choices"][0]["message"]["content"] == said


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_answer_may_be_a_tool_call(tuned, stream, choice):
    call = ids('<tool_call>{"name": "look", "arguments": {}}</tool_call>', END)
    answer = closing(tuned, "chat", looping(THOUGHT, call), stream=stream, tools=TOOLS, tool_choice=choice)
    assert (answer.finish, loop_closed("chat", answer)) == ("tool_calls", True)


def test_a_thought_that_the_client_is_not_shown_is_closed(tuned, stream):
    answer = closing(tuned, "chat", looping(THOUGHT, ANSWER), stream=stream, include_reasoning=False)
    assert (answer.reasoning, answer.text, loop_closed("chat", answer)) == ("", "It is 42.", True)


# Aborts


@pytest.mark.parametrize("n", [1, 2])
def test_a_cancel_reaches_the_answer(tuned, stream, n):
    script, name = looping(THOUGHT, ids("It"), then_step_ms=20), uuid4().hex
    fields = {"stream": stream, "n": n, "max_tokens": ENDLESS, "headers": {"X-Request-Id": name}}
    running = ask_later(tuned, "chat", script, **fields, **CLOSE)
    sent(tuned, script, 2 * n)
    tuned.http.post(f"/v1/requests/{name}/cancel").raise_for_status()
    assert (running.result().stop, loop_closed("chat", running.result())) == ("cancelled", True)
    tuned.emitted(script, 2 * n)


def test_a_deadline_reaches_the_answer(tuned):
    script = looping(THOUGHT, ids("It"), then_step_ms=20)
    assert closing(tuned, "chat", script, max_time=2).stop == "deadline"
    tuned.emitted(script, 2)


def test_a_hang_up_reaches_the_answer(tuned, chat_api, stream):
    script = looping(THOUGHT, ids("It"), then_step_ms=20)
    body = request_body(chat_api, script, stream=stream, max_tokens=ENDLESS, **CLOSE)
    with raw_request(tuned, PATHS[chat_api], body):
        sent(tuned, script)
    tuned.emitted(script, 2)


def test_an_abort_between_the_two_requests_spares_the_engine_the_second(tuned, stream):
    script = paced(THOUGHT, ANSWER)
    answer = closing(tuned, "chat", script, stream=stream, headers={"X-Request-Id": f"gap-{uuid4().hex}"})
    assert (answer.stop, answer.text, loop_closed("chat", answer)) == ("cancelled", "", True)
    ask(tuned, "chat", say(END))  # The engine takes its requests in order.
    assert (len(tuned.events(script, "start")), tuned.emitted(script) < ENDLESS) == (1, True)


def test_if_the_second_request_cannot_be_sent_the_loop_is_cut(tuned, length, stream):
    script = paced(THOUGHT, ANSWER)
    answer = closing(tuned, "chat", script, stream=stream, headers={"X-Request-Id": f"lost-{uuid4().hex}"})
    assert ((answer.finish, answer.stop), answer.tokens) == (CUT, length + 1)
    assert tuned.emitted(script) < ENDLESS


# What is kept


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("tokens", ["canonical", "sampled"])
def test_a_stored_conversation_gives_the_same_tokens_as_resending(tuned, api, stream, tokens):
    script, conversation = looping(THOUGHT, ANSWER), tuned.openai().conversations.create().id
    question = user(uuid4().hex)
    fields = {"history": {"tokens": tokens}, "chat_template_kwargs": {"show_reasoning": True}}
    answer = closing(
        tuned, api, script, stream=stream, messages=[question], conversation=conversation, **fields
    )
    stored = prompt_for(tuned, [user("Sure?")], api, conversation=conversation, **fields)
    if tokens == "sampled":
        assert stored == [*sent(tuned, script)[1]["prompt"], *ANSWER[:-1], *next_turn("Sure?")]
    else:
        reply = assistant(answer.text) | {"reasoning": answer.reasoning}
        assert stored == prompt_for(tuned, [question, reply, user("Sure?")], **fields)


def test_a_background_response_says_so_when_it_is_resumed_and_retrieved(tuned):
    answer = closing(tuned, "responses", looping(THOUGHT, ANSWER), background=True, stream=True)
    resumed = tuned.http.get(f"/v1/responses/{answer.id}", params={"stream": True, "starting_after": 3})
    assert events_of(resumed.text)[-1]["response"]["loop_closed"] is True
    kept = tuned.openai().responses.retrieve(answer.id)
    assert (kept.status, kept.output_text, kept.loop_closed) == ("completed", "It is 42.", True)
    assert_conforms(*answer.events[-3:])


def test_a_repeat_says_so_too(tuned, stream):
    script, conversation = looping(THOUGHT, ANSWER), tuned.openai().conversations.create().id
    fields = {"conversation": conversation, "stream": stream, "headers": {"Idempotency-Key": uuid4().hex}}
    answers = [closing(tuned, "chat", script, **fields) for _ in range(2)]
    assert [(answer.id, loop_closed("chat", answer)) for answer in answers] == [(answers[0].id, True)] * 2


def test_a_cut_thought_that_is_continued_can_be_closed(tuned, stream):
    fields = {"conversation": tuned.openai().conversations.create().id, "stream": stream}
    ask(tuned, "chat", say(*THOUGHT), max_tokens=len(THOUGHT), **fields)
    script = looping(THOUGHT, ANSWER)
    answer = closing(tuned, "chat", script, messages=[], continue_final_message=True, **fields)
    assert (answer.text, loop_closed("chat", answer)) == ("It is 42.", True)


def test_a_trajectory_masks_the_marker(tuned, length, chat_api, stream):
    trajectory, script = Trajectory(tuned), looping(THOUGHT, ANSWER, burst=61, slope=1)
    closing(trajectory, chat_api, script, stream=stream)
    (rollout,), (first, second) = trajectory.rollouts(), sent(tuned, script)
    prompt = [None] * len(first["prompt"])
    thought, answer = ([-0.5 - place for place in range(count)] for count in (length, len(ANSWER)))
    assert rollout["token_ids"] == second["prompt"] + ANSWER
    assert rollout["logprobs"] == [*prompt, *thought, None, *answer]
    assert rollout["loss_mask"] == [int(logprob is not None) for logprob in rollout["logprobs"]]


def test_anthropics_sdk_reads_such_a_reply(tuned):
    client = anthropic.Anthropic(base_url=tuned.url, auth_token=KEY, max_retries=0)
    fields = {"model": NAME, "max_tokens": ENDLESS, "messages": [user("Hello")]}
    whole = client.messages.create(**fields, extra_body={"vllm_xargs": looping(THOUGHT, ANSWER), **CLOSE})
    with client.messages.stream(
        **fields, extra_body={"vllm_xargs": looping(THOUGHT, ANSWER), **CLOSE}
    ) as events:
        (last,) = [event for event in events if event.type == "message_delta"]
        streamed = events.get_final_message()
    assert (whole.loop_closed, last.delta.loop_closed) == (True, True)
    assert [message.content[-1].text for message in (whole, streamed)] == ["It is 42."] * 2
