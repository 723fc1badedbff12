"""gpt-oss with real tool servers: a call that the model did not finish is never run."""

import sys
from contextlib import ExitStack
from uuid import uuid4

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.engine.test_harmony import (
    CLOSE,
    NEXT,
    SPECIAL,
    answering,
    encoding,
    ids,
    looping_in,
    write_tokenizer,
)
from tests.support.apis import ask, ask_later, ended, loop_closed, post, user
from tests.support.checkpoint import write_config
from tests.support.items import listed, new_conversation, reference, without_ids
from tests.support.live import ENDLESS, Running
from tests.support.open_responses import assert_conforms
from tests.support.processes import Process, eventually, free_port, listening
from tests.support.prompts import TOOLS, prompt_for
from tests.support.script import say
from tests.support.server import NAME, SCRIPTED, environment
from tests.support.stock import side_by_side
from tests.support.trajectories import Trajectory, sampled_in

PYTHON = {"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}], "max_tool_calls": 1}
BROWSER = {"tools": [{"type": "web_search_preview"}], "max_tool_calls": 1}
CODE = "<|channel|>analysis to=python<|message|>"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    ports = {"python": free_port(), "browser": free_port()}
    with ExitStack() as running:
        for name, port in ports.items():
            command = [sys.executable, "-m", "tests.support.tool_server", name, port]
            process = running.enter_context(Process(command, folder / "tools.log", environment(folder)))
        eventually(lambda: all(map(listening, ports.values())), 120)
        process.addresses = ",".join(f"127.0.0.1:{port}" for port in ports.values())
        yield process


@pytest.fixture(scope="module")
def servers(tmp_path_factory, tools):
    model = tmp_path_factory.mktemp("checkpoint")
    write_tokenizer(model)
    layers = {"num_local_experts": 0, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
    attention = {"sliding_window": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    kind = {"model_type": "gpt_oss", "architectures": ["Qwen3ForCausalLM"], "vocab_size": SPECIAL.stop}
    write_config(model, eos_token_id=ids("<|return|>", "<|call|>"), **kind, **layers, **attention)
    flags = [*SCRIPTED, "--enable-auto-tool-choice", "--tool-call-parser", "openai"]
    flags += ["--reasoning-parser", "openai_gptoss", "--tool-server", tools.addresses]
    variables = {"VLLM_ENABLE_RESPONSES_API_STORE": 1, "VLLM_SERVER_DEV_MODE": 1}
    with side_by_side(tmp_path_factory, *flags, model=model, **variables) as started:
        yield started


@pytest.fixture
def ours(servers):
    return servers[0]


@pytest.fixture
def word():
    return uuid4().hex[:8]


def ran(tools, word):
    return f"ran {word}" in tools.log


def says_a_call_finished(answer):
    done = [event["item"] for event in answer.events if event.get("type") == "response.output_item.done"]
    items = [*done, *answer.events[-1].get("response", answer.events[-1])["output"]]
    return any(item["type"].endswith("_call") and item["status"] == "completed" for item in items) or any(
        event.get("type", "").endswith("_call.completed") for event in answer.events
    )


@pytest.mark.parametrize("fields", [{}, {"stop": "<|call|>"}, {"stop_token_ids": ids("<|call|>")}])
def test_a_finished_call_is_run(ours, tools, word, stream, fields):
    answer = ask(ours, "responses", say(*ids(CODE, word, "<|call|>")), stream=stream, **PYTHON, **fields)
    assert (ran(tools, word), answer.finish) == (True, "completed")


def test_a_trajectory_has_what_was_sampled_before_and_after_a_call(ours, word, stream):
    trajectory, script = Trajectory(ours), say(*ids(CODE, word, "<|call|>"))
    ask(trajectory, "responses", script, stream=stream, **PYTHON)
    rollouts, given = trajectory.rollouts(), ours.events(script, "start")
    assert (len(rollouts), rollouts[0]["turns"][0]["finish_reason"]) == (2, "tool_calls")
    assert [(rollout["token_ids"], sampled_in(rollout)) for rollout in rollouts] == [
        (entry["prompt"] + script["say"], script["say"]) for entry in given
    ]


def test_a_cancel_runs_nothing_as_on_stock(servers, tools, word):
    for server in servers:
        script = say(*ids(CODE, word), step_ms=5)
        started = post(server, "responses", script, background=True, max_tokens=ENDLESS, **PYTHON).json()
        server.given(script)
        ask(server, "completions", say(), max_tokens=40)  # By now the code is half written.
        assert server.http.post(f"/v1/responses/{started['id']}/cancel").json()["status"] == "cancelled"
        assert (server.emitted(script) > len(script["say"]), ran(tools, word)) == (True, False)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"max_tokens": 30}, "length"),
        ({"max_tokens": ENDLESS, "max_time": 1}, "deadline"),
        ({"stop": " two", "stop_in_reasoning": True}, "stop"),
    ],
)
def test_nor_is_code_run_that_anything_else_has_cut(ours, tools, word, stream, fields, why):
    script = say(*ids(CODE, word, " one two"), step_ms=5)
    answer = ask(ours, "responses", script, stream=stream, **PYTHON, **fields)
    assert (answer.finish, answer.stop) == ended("responses", why, " two")
    assert (ran(tools, word), says_a_call_finished(answer)) == (False, False)


def test_nor_cut_code_that_follows_a_whole_call(ours, tools, word, stream):
    whole = "<|channel|>commentary to=functions.look<|message|>{}<|end|><|start|>assistant"
    fields = {"stop": " two", "stop_in_reasoning": True, "max_tool_calls": 1}
    offered = [*PYTHON["tools"], {"type": "function", "name": "look", "parameters": {"type": "object"}}]
    answer = ask(
        ours, "responses", say(*ids(whole, CODE, word, " two")), stream=stream, tools=offered, **fields
    )
    assert (answer.stop, ran(tools, word)) == (" two", False)


@pytest.mark.parametrize("path", ["/abort_requests", "/pause?mode=abort"])
def test_nor_code_that_vllm_has_aborted(ours, tools, word, stream, path):
    running = Running(ours, "responses", *ids(CODE, word), stream=stream, **PYTHON)
    running.entry(tokens=20)
    ours.http.post(path, json={}).raise_for_status()
    answer = running.answer.result()
    ours.http.post("/resume").raise_for_status()
    assert (answer.finish, answer.stop) == ("incomplete", "abort")
    assert (ran(tools, word), says_a_call_finished(answer)) == (False, False)


def test_a_search_that_was_cut_ends_the_response_without_an_error(ours, tools, word, stream):
    call = ids('<|channel|>analysis to=browser.search<|message|>{"query": "', word)
    running = Running(ours, "responses", *call, stream=stream, **BROWSER)
    running.entry(tokens=len(call))
    answer = running.cancel()
    assert (answer.error, answer.finish, ran(tools, word)) == (None, "cancelled", False)


def test_a_cancel_does_not_wait_for_a_running_tool(ours, tools, word, stream):
    running = Running(ours, "responses", *ids(CODE, word, " sleep", "<|call|>"), stream=stream, **PYTHON)
    eventually(lambda: ran(tools, word))
    answer = running.cancel()
    assert (answer.finish, answer.stop) == ended("responses", "cancelled")
    assert ours.openai().responses.retrieve(answer.id).status == "cancelled"


def test_a_background_response_with_a_tool_ends_without_an_error(ours, tools, word):
    script = say(*ids(CODE, word, "<|call|>"))
    answer = ask(ours, "responses", script, background=True, stream=True, **PYTHON)
    assert (answer.error, answer.finish, ran(tools, word)) == (None, "completed", True)
    refused = ask(ours, "responses", script, stream=True, logit_bias={"9999999": 1}, **PYTHON)
    assert "9999999" in refused.error["message"]


def test_a_message_whose_only_call_a_stop_token_has_cut_asks_for_no_tool(ours, stream):
    script = say(*ids('<|channel|>commentary to=functions.look<|message|>{"word": "one', " two"))
    offered = [{"name": "look", "input_schema": {"type": "object"}}]
    answer = ask(ours, "messages", script, stream=stream, tools=offered, stop_token_ids=ids(" two"))
    assert answer.finish == "end_turn"


@pytest.mark.parametrize("why", ["stop", "length"])
def test_a_function_call_that_was_cut_ends_alike_streamed_or_not(ours, chat_api, stream, why):
    call = ids('<|channel|>commentary to=functions.look<|message|>{"word": "one', " two")
    function = {"name": "look", "parameters": {"type": "object"}}
    tools = {
        "chat": TOOLS,
        "responses": [{"type": "function", **function}],
        "messages": [{"name": "look", "input_schema": function["parameters"]}],
    }
    fields = {"stop": "two"} if why == "stop" else {"max_tokens": len(call)}
    answer = ask(ours, chat_api, say(*call, step_ms=5), stream=stream, tools=tools[chat_api], **fields)
    assert (answer.finish, answer.stop) == ended(chat_api, why, "two")
    assert chat_api != "responses" or not says_a_call_finished(answer)


def searched(server, word, **fields):
    """A reply that thinks, searches, and answers with what it found."""
    search = (
        f'<|channel|>analysis<|message|>Hm{NEXT}analysis to=browser.search<|message|>{{"query": "{word}"}}'
    )
    replies = [say(*ids(search, "<|call|>")), say(*answering("A parrot.", "<|return|>"))]
    with server.cued({word: replies}):
        answer = ask(server, "responses", None, messages=[user(word)], max_tokens=200, **BROWSER, **fields)
    answer.output = answer.events[-1].get("response", answer.events[-1])["output"]
    assert [item["type"] for item in answer.output] == [
        "reasoning",
        "web_search_call",
        "reasoning",
        "message",
    ]
    return answer


def test_a_search_is_taken_back_in_every_way(ours, word, stream):
    conversation, copy = new_conversation(ours), new_conversation(ours, user(word))
    first, output = (
        searched(ours, word, stream=stream),
        searched(ours, word, conversation=conversation).output,
    )
    ours.http.post(f"/v1/conversations/{copy}/items", json={"items": first.output}).raise_for_status()
    ways = [
        ("responses", [user(word), *first.output], {}),
        ("responses", [user(word), *first.output], {"store": False}),
        ("responses", [user(word), *map(reference, output)], {}),
        ("responses", [], {"previous_response_id": first.id}),
        ("responses", [], {"conversation": copy}),
        ("chat", [], {"conversation": conversation}),
    ]
    for api, earlier, fields in ways:
        given = prompt_for(ours, [*earlier, user("R")], api, *answering("<|return|>"), **fields)
        expected = (
            f"{word}{NEXT}final<|message|>A parrot.<|end|><|start|>user<|message|>R<|end|><|start|>assistant"
        )
        assert encoding().decode(given).endswith(expected), fields


def test_a_search_is_stored_alike_streamed_or_not(ours, word):
    conversations = [new_conversation(ours), new_conversation(ours)]
    for conversation, stream in zip(conversations, (False, True), strict=True):
        searched(ours, word, conversation=conversation, stream=stream)
    whole, streamed = (without_ids(listed(ours, conversation)) for conversation in conversations)
    assert streamed == whole


def without_searches(sent):
    """The Open Responses schema knows no built-in tool."""
    if isinstance(sent, list):
        kinds = [(one, one.get("item", one).get("type", "")) for one in sent]
        return [without_searches(one) for one, kind in kinds if "web_search" not in kind]
    if "response" in sent:
        return sent | {"response": without_searches(sent["response"])}
    return sent | {name: without_searches(sent[name]) for name in ("tools", "output") if name in sent}


def test_a_response_with_a_search_conforms(ours, word, stream):
    events = searched(ours, word, stream=stream).events
    TypeAdapter(list[Response | ResponseStreamEvent]).validate_python(events)
    assert_conforms(*without_searches(events))


@pytest.mark.parametrize(
    ("call", "offered"),
    [('<|channel|>analysis to=browser.search<|message|>{"query": "it"}', BROWSER), (f"{CODE}1", PYTHON)],
    ids=["search", "code"],
)
def test_openais_sdk_follows_the_stream_and_can_refer_to_each_of_its_items(ours, word, call, offered):
    replies = [say(*ids(call, "<|call|>")), say(*answering("A parrot.", "<|return|>"))]
    with (
        ours.cued({word: replies}),
        ours.openai().responses.stream(model=NAME, input=word, **offered) as events,
    ):
        streamed = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
        response = events.get_final_response()
    assert [item["id"] for item in streamed] == [item.id for item in response.output]
    end, referring = answering("<|return|>"), [user(word), *map(reference, streamed), user("R")]
    chained = prompt_for(ours, [user("R")], "responses", *end, previous_response_id=response.id)
    assert prompt_for(ours, referring, "responses", *end) == chained


# A looping thought that is closed


def test_a_response_has_one_thought_closed_however_many_tools_it_calls(ours, tools, word):
    scripts = [looping_in("analysis"), say(*ids(CODE, word, "<|call|>")), looping_in("analysis")]
    with ours.cued({"Hello": scripts}):
        answer = ask(ours, "responses", None, **PYTHON, **CLOSE)
    assert (ran(tools, word), answer.stop, loop_closed("responses", answer)) == (
        True,
        "repetition_detected",
        True,
    )


@pytest.mark.parametrize("path", ["/pause?mode=abort", "/abort_requests"])
def test_vllms_own_abort_reaches_the_answer_to_a_closed_thought(ours, path):
    script = looping_in("analysis", "<|channel|>final<|message|>", then_step_ms=20)
    running = ask_later(ours, "chat", script, **CLOSE)
    eventually(lambda: len(ours.events(script, "start")) == 2)
    ours.http.post(path, json={}).raise_for_status()
    answer = running.result()
    ours.http.post("/resume").raise_for_status()
    assert (answer.finish, loop_closed("chat", answer)) == ("abort", True)
    ours.emitted(script, 2)


def test_a_pause_that_waits_for_replies_cuts_a_looping_thought_and_aborts_nothing(ours):
    script = looping_in("analysis", "42", burst=16, step_ms=30)
    running = ask_later(ours, "chat", script, **CLOSE)
    ours.given(script)
    ours.http.post("/pause?mode=wait").raise_for_status()
    answer = running.result()
    ours.http.post("/resume").raise_for_status()
    assert (answer.finish, answer.stop) == ended("chat", "repetition_detected")
    assert (answer.reasoning[:10], loop_closed("chat", answer)) == (" again and", True)
