"""A model in gpt-oss's format, whose prompts and replies vLLM builds from ids."""

from functools import cache

import pytest
from openai_harmony import load_harmony_encoding
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.apis import ask, assistant, ended, loop_closed, post, user
from tests.support.checkpoint import write_config
from tests.support.episodes import Episode
from tests.support.items import function, result_of
from tests.support.live import ENDLESS, Running
from tests.support.loops import TASK, step, steps
from tests.support.open_responses import assert_conforms
from tests.support.prompts import SAMPLED, TOOLS, prompt_for
from tests.support.script import looping, say
from tests.support.server import FORKED, SCRIPTED, Server
from tests.support.trajectories import Trajectory, sampled_in

WORDS, SPECIAL = range(199998), range(199998, 200019)
THOUGHT = "Q: a final thought"
NEXT = "<|end|><|start|>assistant<|channel|>"


@cache
def encoding():
    return load_harmony_encoding("HarmonyGptOss")


def ids(*pieces):
    return [token for piece in pieces for token in encoding().encode(piece, allowed_special="all")]


def answering(*pieces):
    return ids(f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}final<|message|>", *pieces)


def write_tokenizer(folder):
    """Harmony's vocabulary, without the merges: vLLM only decodes with this one."""
    letters = bytes_to_unicode()
    vocabulary = {"".join(map(letters.get, encoding()._inner.decode_bytes([id_]))): id_ for id_ in WORDS}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([encoding().decode([id_]) for id_ in SPECIAL])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|return|>").save_pretrained(folder)


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("harmony"), tmp_path_factory.mktemp("checkpoint")
    write_tokenizer(model)
    # vLLM picks Harmony by the type alone. The layers are of a kind that the CPU plugin loads.
    write_config(
        model,
        model_type="gpt_oss",
        architectures=["Qwen3ForCausalLM"],
        vocab_size=SPECIAL.stop,
        eos_token_id=ids("<|return|>", "<|call|>"),
        num_local_experts=0,
        num_key_value_heads=1,
        layer_types=["full_attention"],
        sliding_window=None,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4},
    )
    flags = [*SCRIPTED, "--enable-auto-tool-choice", "--tool-call-parser", "openai"]
    flags += ["--reasoning-parser", "openai_gptoss"]
    with Server(folder, *flags, model=model, **FORKED) as started:
        yield started


@pytest.mark.parametrize(
    ("pieces", "fields", "text", "stop"),
    [
        (["42 ", "Q", ":", " more"], {"stop": "Q:"}, "42 ", "Q:"),
        (["42", " okay"], {"stop": ["final", "ka"]}, "42 o", "ka"),
        (["42", "🦜", "!", "more"], {"stop": "🦜!"}, "42", "🦜!"),
        (["42", "."], {"stop_regex": r"2\."}, "4", "2."),
        (["42", " okay"], {"stop": "ka", "include_stop_str_in_output": True}, "42 oka", "ka"),
        (["42", "Q", "<|return|>"], {"stop": "Q:"}, "42Q", None),
    ],
)
def test_a_stop_waits_for_the_answer_and_is_cut_from_it(
    harmony, chat_api, stream, pieces, fields, text, stop
):
    answer = ask(harmony, chat_api, say(*answering(*pieces), step_ms=5), stream=stream, **fields)
    assert (answer.reasoning, answer.text) == (THOUGHT, text)
    assert (answer.finish, answer.stop) == ended(chat_api, "stop" if stop else "turn", stop)


def test_a_stop_token_waits_and_is_hidden_too(harmony, stream):
    script = say(*answering("42", " a", " b"))
    answer = ask(harmony, "chat", script, stream=stream, stop_token_ids=ids(" a"))
    assert (answer.reasoning, answer.text, [answer.stop]) == (THOUGHT, "42", ids(" a"))


def test_a_stop_in_reasoning_fires_in_the_thought_but_not_in_its_header(harmony, stream):
    answer = ask(harmony, "chat", say(*answering()), stream=stream, stop="al", stop_in_reasoning=True)
    assert (answer.reasoning, answer.text, answer.stop) == ("Q: a fin", "", "al")


def test_a_stop_within_min_tokens_is_shown(harmony, stream):
    script, least = say(*answering("a", ".", "b", ".", "c")), len(answering("a", "."))
    assert ask(harmony, "chat", script, stream=stream, stop=".", min_tokens=least).text == "a.b"


def test_held_text_is_flushed_at_the_token_budget(harmony, chat_api, stream):
    tokens = answering("42", "Q")
    assert (
        ask(harmony, chat_api, say(*tokens), stream=stream, stop="Q:", max_tokens=len(tokens)).text == "42Q"
    )


def test_a_tool_call_survives_a_stop_that_is_in_its_header(harmony):
    call = ids(f"<|channel|>analysis<|message|>Hm{NEXT}commentary to=functions.look<|message|>{{}}<|call|>")
    answer = ask(harmony, "chat", say(*call), tools=TOOLS, stop="look")
    (made,) = answer.events[0]["choices"][0]["message"]["tool_calls"]
    assert (answer.finish, made["function"]) == ("tool_calls", {"name": "look", "arguments": "{}"})


def test_each_turn_of_a_trajectory_is_a_rollout_of_its_own_and_says_why(harmony, chat_api, stream):
    call = ids(f"<|channel|>analysis<|message|>Hm{NEXT}commentary to=functions.look<|message|>{{}}<|call|>")
    trajectory, scripts = Trajectory(harmony), [say(*call), say(*answering("42", "<|return|>"))]
    tools = Episode(chat_api, TASK).fields["tools"]
    for script, messages in zip(scripts, ([TASK], [TASK, *step(chat_api, 0, words=2)]), strict=True):
        ask(trajectory, chat_api, script, messages=messages, tools=tools, stream=stream)
    rollouts = trajectory.rollouts()
    assert [(rollout["token_ids"], sampled_in(rollout)) for rollout in rollouts] == [
        (harmony.given(script)["prompt"] + script["say"], script["say"]) for script in scripts
    ]
    told = [(turn["finish_reason"], turn["history_fallback"]) for one in rollouts for turn in one["turns"]]
    assert told == [("tool_calls", "no_text_template"), ("stop", "no_text_template")]


def test_a_cancelled_reply_keeps_its_text(harmony, chat_api):
    running = Running(harmony, chat_api, *answering("Hi"), stream=True)
    running.entry(tokens=len(answering("Hi")))
    answer = running.cancel()
    assert (answer.text[:2], answer.finish, answer.stop) == ("Hi", *ended(chat_api, "cancelled"))


def test_the_share_of_a_prompt_that_was_cached_is_counted(harmony):
    before = harmony.metric("turnstile_prompt_cached_ratio_count")
    ask(harmony, "chat", say(*answering("<|return|>")))
    assert harmony.metric("turnstile_prompt_cached_ratio_count") == before + 1


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_conversation_equals_what_the_user_saw(harmony, api):
    conversation, end = harmony.openai().conversations.create().id, answering("<|return|>")
    prompt_for(harmony, [user("Q")], api, *answering("A", "STOP"), conversation=conversation, stop="STOP")
    stored = prompt_for(harmony, [user("R")], api, *end, conversation=conversation)
    assert stored == prompt_for(harmony, [user("Q"), assistant("A"), user("R")], api, *end)


def test_a_stored_result_in_parts_is_read_as_one_text(harmony):
    parts = [{"type": "input_text", "text": text} for text in ("Sun", "ny")]
    call = {"type": "function_call", "call_id": "call_1", "name": "look", "arguments": "{}"}
    items = [user("Q"), call, {"type": "function_call_output", "call_id": "call_1", "output": parts}]
    conversation = harmony.openai().conversations.create(items=items).id
    given = prompt_for(harmony, [user("R")], "responses", *answering("<|return|>"), conversation=conversation)
    assert "<|message|>Sunny<|end|>" in encoding().decode(given)


def test_a_chain_goes_on_after_a_call_of_a_tool_that_nobody_offered(harmony):
    first = ask(harmony, "responses", say(*ids("<|channel|>commentary to=repo.list<|message|>{}<|call|>")))
    assert [item["type"] for item in first.events[0]["output"]] == ["mcp_call"]
    ask(harmony, "responses", say(*answering("<|return|>")), previous_response_id=first.id)


@pytest.mark.parametrize("budget", [64, 6000])
def test_a_long_loop_keeps_its_task_and_is_counted_so(harmony, budget):
    end, later = answering("<|return|>"), [assistant("Not yet."), user("continue")]
    fields = {"instructions": "Be brief.", "max_output_tokens": budget}
    for ending in ([], later):
        script, messages = say(*end), [user("Hello"), assistant("Hi"), TASK, *steps("responses"), *ending]
        response = post(harmony, "responses", script, messages=messages, truncation="auto", **fields).json()
        given, kept = harmony.given(script)["prompt"], steps("responses", response["dropped_steps"])
        assert (response["dropped_turns"], 2000 < len(given) <= 8192 - min(budget, 4096)) == (1, True)
        assert given == prompt_for(harmony, [TASK, *kept, *ending], "responses", *end, **fields)
        body = {"input": messages, "truncation": "auto", **fields}
        counted = harmony.http.post("/v1/responses/input_tokens", json=body).json()
        assert counted["input_tokens"] == response["usage"]["input_tokens"] == len(given)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_the_other_apis_truncate_too(harmony, api):
    script = say(*(end := answering("<|return|>")))
    response = post(harmony, api, script, messages=[TASK, *steps(api)], truncation="auto")
    kept = steps(api, int(response.headers["Turnstile-Dropped-Steps"]))
    assert harmony.given(script)["prompt"] == prompt_for(harmony, [TASK, *kept], api, *end)


def test_a_prompt_that_cannot_fit_gets_the_code_that_clients_look_for(harmony, chat_api):
    response = post(harmony, chat_api, say(), messages=[TASK, *step(chat_api, 0, words=9000)])
    assert (response.status_code, "no room for a reply" in response.text) == (400, True)


def test_a_prefill_is_continued_in_the_final_channel(harmony, stream):
    script, messages = say(*ids(" four", ".", " So")), [user("Q"), assistant("It is")]
    answer = ask(harmony, "messages", script, messages=messages, stop=".", stream=stream)
    assert (answer.reasoning, answer.text, answer.stop) == ("", " four", ".")
    given = harmony.given(script)["prompt"]
    assert encoding().decode(given).endswith(f"Q{NEXT}final<|message|>It is")
    counted = harmony.http.post("/v1/messages/count_tokens", json={"model": "model", "messages": messages})
    assert counted.json()["input_tokens"] == len(given)


@pytest.mark.parametrize(("field", "value"), [("history", SAMPLED), ("continue_final_message", True)])
def test_what_needs_a_text_template_is_refused(harmony, field, value):
    conversation = harmony.openai().conversations.create().id
    fields = {"conversation": conversation, "add_generation_prompt": False, field: value}
    response = post(harmony, "chat", say(), **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


CALLING = f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}commentary to=functions.look<|message|>{{}}<|call|>"


@pytest.mark.parametrize(
    "reply",
    [
        f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}final<|message|>Hi<|return|>",
        f"<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant{CALLING}",
        "<|channel|>analysis<|message|>It is cut",
        "<|channel|>final<|message|>It is cut",
    ],
    ids=["answer", "preamble and call", "cut thought", "cut answer"],
)
def test_responses_and_events_conform(harmony, reply, stream):
    fields = {"tools": [function("look")], "max_tokens": len(ids(reply)), "stream": stream}
    assert_conforms(*ask(harmony, "responses", say(*ids(reply)), **fields).events)


def test_a_sealed_thought_returns_to_the_prompt_of_the_next_step(harmony, stream):
    fields = {"tools": [function("look")], "store": False, "include": ["reasoning.encrypted_content"]}
    events = ask(harmony, "responses", say(*ids(CALLING)), stream=stream, **fields).events
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    for thought, call in [events[-1].get("response", events[-1])["output"], *[done] * stream]:
        sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
        messages = [user("Q"), sealed, call, result_of(call)]
        given = prompt_for(harmony, messages, "responses", *answering("<|return|>"), **fields)
        assert f"analysis<|message|>{THOUGHT}<|end|>" in encoding().decode(given)
        counted = harmony.http.post("/v1/responses/input_tokens", json={"input": messages, **fields})
        assert counted.json()["input_tokens"] == len(given)


CLOSE = {"loop_in_reasoning": "close", "max_tokens": ENDLESS}


def looping_in(header, *answer, **how):
    return looping(ids(f"<|channel|>{header}<|message|>", " again and" * 800), ids(*answer), **how)


def test_a_looping_thought_is_closed_and_the_model_picks_its_next_channel(harmony, chat_api, stream):
    script = looping_in("analysis", "<|channel|>final<|message|>", "42", " Q:", " more")
    answer = ask(harmony, chat_api, script, stream=stream, stop=" Q:", **CLOSE)
    assert (answer.text, set(answer.reasoning.split())) == ("42", {"again", "and"})
    assert ((answer.finish, answer.stop), loop_closed(chat_api, answer)) == (
        ended(chat_api, "stop", " Q:"),
        True,
    )
    assert encoding().decode(harmony.events(script, "start")[1]["prompt"][-3:]) == "<|end|><|start|>assistant"


@pytest.mark.parametrize(("said", "fits"), [("{}", True), ("42", False)])
def test_a_grammar_binds_the_answer_to_a_closed_thought(harmony, said, fits):
    script = looping_in("analysis", f"<|channel|>final json<|message|>{said}<|return|>", burst=1)
    response = post(harmony, "chat", script, response_format={"type": "json_object"}, **CLOSE)
    assert (response.is_success, len(harmony.events(script, "start"))) == (fits, 2)


@pytest.mark.parametrize("header", ["final", "commentary to=functions.look", "analysis to=python"])
def test_a_loop_in_anything_but_a_thought_is_cut(harmony, header):
    answer = ask(harmony, "chat", looping_in(header, "42"), tools=TOOLS, **CLOSE)
    assert (answer.stop, loop_closed("chat", answer)) == ("repetition_detected", False)
