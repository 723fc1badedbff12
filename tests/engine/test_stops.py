"""A caller's stops, on real vLLM."""

import json

import pytest

from tests.support.apis import PATHS, ask, ask_later, ended, post, read, request_body, user
from tests.support.inside import POISON
from tests.support.prompts import END
from tests.support.script import ids, say, spelled
from tests.support.server import NAME

MANY = [f"stop number {number}" for number in range(63)]


@pytest.mark.parametrize(
    ("pieces", "fields", "text", "stop"),
    [
        (["a", "\n", "\n", "b"], {"stop": "\n\n"}, "a", "\n\n"),
        (["a\n", "\nb"], {"stop": ["\n\n"]}, "a", "\n\n"),
        (["abcd"], {"stop": ["abcd", "bc"]}, "a", "bc"),
        (["a", " END", "b"], {"stop": ["", *MANY, "END", ""]}, "a ", "END"),
        (["a", " END", "b"], {"stop": "END", "include_stop_str_in_output": True}, "a END", "END"),
        (["a", " END", "b"], {"stop_words": ["x"], "stop_str": "END", "no_stop_trim": True}, "a END", "END"),
        (["a\nb\\nc"], {"stop": "\\n"}, "a\nb", "\\n"),
        (["a", "<|user|>", "b"], {"stop": "<|user|>"}, "a", "<|user|>"),
        (["a", "\n", "<|user|>", "b", "c"], {"stop": "\n<|user|>b"}, "a", "\n<|user|>b"),
        (["a", "<|user|>", "b", "|"], {"stop": "|"}, "ab", "|"),
        (["Answer: 42. So"], {"stop_regex": r"\d{1,4}\."}, "Answer: ", "42."),
        (["naïve 🦜🦀 x"], {"stop": "🦀"}, "naïve 🦜", "🦀"),
        (["a", " END"], {"stop": [*MANY, "END"], "stop_words": ["END", *MANY]}, "a ", "END"),
    ],
)
def test_a_reply_ends_at_its_stop(server, api, stream, pieces, fields, text, stop):
    answer = ask(server, api, say(*pieces), stream=stream, **fields)
    assert (answer.text, answer.finish, answer.stop) == (text, *ended(api, "stop", stop))


@pytest.mark.parametrize(
    "spelling", ["stop", "stop_sequences", "stop_strings", "stop_words", "stop_str", "stop_token"]
)
def test_every_spelling_is_a_stop(server, api, spelling):
    assert ask(server, api, say("a", "!", "b"), **{spelling: "!"}).text == "a"


@pytest.mark.parametrize("field", ["stop_token_ids", "eos_token_id"])
def test_a_stop_id_ends_the_reply_and_is_named(server, api, stream, field):
    (bang,) = ids("!")
    answer = ask(server, api, say("a", bang, "b"), stream=stream, **{field: bang})
    assert (answer.text, answer.stop) == ("a", None if api == "messages" else bang)


def test_a_full_list_of_stop_ids_displaces_none_of_the_models(server):
    many = list(range(20000, 20128))
    assert ask(server, "chat", say("a", END, "b"), stop_token_ids=many).text == "a"
    assert ask(server, "chat", say("a", many[-1], "b"), stop_token_ids=many).stop == many[-1]


@pytest.mark.parametrize("nothing", [None, "", [], [""]])
def test_an_empty_stop_is_no_stop(server, api, nothing):
    answer = ask(
        server, api, say("a", "b"), max_tokens=2, stop=nothing, stop_regex=nothing, eos_token_id=nothing
    )
    assert (answer.text, answer.finish, answer.stop) == ("ab", *ended(api, "length"))


def test_max_new_tokens_is_the_budget(server, api):
    assert ask(server, api, say(), max_tokens=None, max_new_tokens=3).tokens == 3


@pytest.mark.parametrize("spelling", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
def test_each_api_takes_the_others_spellings_of_the_budget(server, api, spelling):
    body = request_body(api, say(), max_tokens=None) | {spelling: 3}
    assert read(api, [server.http.post(PATHS[api], json=body).json()]).tokens == 3


def test_on_a_chat_max_completion_tokens_beats_max_tokens(server):
    assert ask(server, "chat", say(), max_tokens=2, max_completion_tokens=3).tokens == 3


def test_a_response_that_runs_out_of_budget_ends_its_stream_as_incomplete(server):
    answer = ask(server, "responses", say(), stream=True, max_tokens=3)
    assert answer.events[-1]["type"] == "response.incomplete"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"stop": 5}, "stop"),
        ({"stop_words": [["a"]]}, "stop_words"),
        ({"stop": "x" * 1025}, "stop"),
        ({"stop": MANY, "stop_strings": ["a", "b"]}, "stop_strings"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"eos_token_id": -1}, "eos_token_id"),
        ({"eos_token_id": True}, "eos_token_id"),
        ({"stop_regex": "("}, "stop_regex"),
        ({"stop_regex": "(a+)+b"}, "stop_regex"),
        ({"stop_regex": "a?"}, "stop_regex"),
        ({"stop_regex": ".{1,500}x", "n": 100}, "stop_regex"),
        ({"no_stop_trim": True, "include_stop_str_in_output": False}, "no_stop_trim"),
        ({"max_new_tokens": 3}, "max_new_tokens"),
        ({"max_time": 0}, "max_time"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size"),
        ({"history": {"tokens": "raw"}}, "history"),
        ({"stop": "a", "use_beam_search": True}, "stop"),
        ({"stop_regex": "a", "use_beam_search": True}, "stop_regex"),
        ({"stop_token_ids": 7, "use_beam_search": True}, "stop_token_ids"),
        ({"max_time": 5, "use_beam_search": True}, "max_time"),
        ({"loop_guard": True, "use_beam_search": True}, "loop_guard"),
        ({"stop_regex": [*MANY, "a", "b"]}, "stop_regex"),
        ({"stop_regex": "(?x)a" + " " * 1020}, "stop_regex"),
        ({"stop_token_ids": list(range(128)), "eos_token_id": 128}, "eos_token_id"),
    ],
)
def test_a_bad_field_is_refused_by_name_before_any_stream_opens(server, api, fields, named):
    response = post(server, api, say(), stream=True, **fields)
    body = response.json()
    assert response.status_code == 400
    assert f"`{named}" in body["error"]["message"]
    if api == "messages":
        assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    else:
        assert (body["error"]["param"], body["error"]["type"]) == (named, "BadRequestError")


def test_only_what_could_become_a_stop_is_held_back(server, api):
    answer = ask(
        server, api, say("Hi", " #", "!", " #", step_ms=150), stream=True, max_tokens=4, stop="#" * 40
    )
    assert (answer.pieces[0][:2], answer.text) == ("Hi", "Hi #! #")
    assert len(answer.pieces) > 1


def test_one_requests_stops_do_not_reach_another(server):
    script = ("a", "!", "b", END)
    stopping = ask_later(server, "chat", say(*script, step_ms=30), stop="!", stop_token_ids=ids("b"))
    assert ask(server, "chat", say(*script, step_ms=30)).text == "a!b"
    assert stopping.result().text == "a"


@pytest.mark.parametrize("burst", [1, 4])
def test_usage_ids_and_logprobs_end_with_the_token_that_completed_the_stop(server, stream, burst):
    script = say("a", "b", "c", "d", "e", "f", burst=burst)
    answer = ask(server, "chat", script, stream=stream, stop="bc", logprobs=True, return_token_ids=True)
    choices = [choice for event in answer.events for choice in event["choices"]]
    assert (answer.text, answer.tokens) == ("a", 3)
    assert [token for choice in choices for token in choice.get("token_ids") or ()] == ids("a", "b", "c")
    logprobs = [
        entry["token"] for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]
    ]
    assert logprobs == ["a", "b", "c"]


def test_a_stop_frees_the_engine_and_vllm_counts_the_request(server, stream):
    before = server.metrics()
    script = say("a", "!", step_ms=100)
    ask(server, "chat", script, stream=stream, stop="!", max_tokens=1000)
    assert server.emitted(script) < 20
    after = server.metrics()
    for name, labels in [
        ("vllm:request_success_total", {"finished_reason": "stop"}),
        ("vllm:e2e_request_latency_seconds_count", {}),
        ("turnstile_endings_total", {"cause": "stop"}),
    ]:
        assert after(name, **labels) - before(name, **labels) == 1


def test_a_stop_within_min_tokens_does_not_fire(server, stream):
    assert ask(server, "chat", say("a", "!", "b", "!"), stream=stream, stop="!", min_tokens=2).text == "a!b"


def test_each_choice_stops_by_itself(server, stream):
    script = say("a", "!", say_1=ids("b", "c", "d", "?"))
    texts, stops = ["", ""], {}
    for event in ask(server, "completions", script, stream=stream, n=2, stop=["!", "?"]).events:
        for choice in event["choices"]:
            texts[choice["index"]] += choice["text"]
            stops[choice["index"]] = choice["stop_reason"]
    assert (texts, stops) == (["a", "bcd"], {0: "!", 1: "?"})


def test_a_stop_in_the_echoed_prompt_does_not_fire(server, stream):
    assert ask(server, "completions", say("a", "l"), stream=stream, stop="l", echo=True).text == "Helloa"


def test_every_chat_of_a_batch_stops(server):
    body = {"model": NAME, "messages": [[user("A")], [user("B")]], "max_tokens": 9, "stop": [*MANY, "!"]}
    response = server.http.post("/v1/chat/completions/batch", json=body | {"vllm_xargs": say("a", "!")})
    choices = response.json()["choices"]
    assert [(choice["message"]["content"], choice["stop_reason"]) for choice in choices] == [("a", "!")] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"truncation": "auto"},
        {"conversation": "conv_1"},
        {"on_disconnect": "keep"},
        {"history": {"stop_words": "keep"}},
        {"history": {"tokens": "sampled"}},
    ],
    ids=str,
)
def test_a_batch_refuses_by_name_what_only_a_single_chat_can_have(server, fields):
    body = {"model": NAME, "messages": [[user("A")]], "max_tokens": 1, **fields}
    refused = server.http.post("/v1/chat/completions/batch", json=body)
    assert (refused.status_code, [refused.json()["error"]["param"]]) == (400, list(fields))


def test_invocations_stop_too(server):
    body = {"model": NAME, "messages": [user("A")], "stop_words": "!", "vllm_xargs": say("a", "!")}
    assert server.http.post("/invocations", json=body).json()["choices"][0]["message"]["content"] == "a"


def test_a_tool_call_is_parsed_beside_stops_that_begin_like_it(server, stream):
    call = json.dumps({"name": "look", "arguments": {"word": "owl"}})
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    script = say("<tool_call>", call, "</tool_call>", END)
    answer = ask(server, "chat", script, stream=stream, tools=tools, stop=["<tool>", '"word": "cat'])
    messages = [
        choice.get("message") or choice["delta"] for event in answer.events for choice in event["choices"]
    ]
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    assert json.loads("".join(call.get("arguments") or "" for call in calls)) == {"word": "owl"}
    assert answer.finish == "tool_calls"


def test_a_fault_in_matching_fails_one_request_and_no_other(server, api, stream):
    bystander = ask_later(server, "chat", say(*spelled("unharmed"), END, step_ms=20))
    script = say("a", POISON, step_ms=5)
    response = post(server, api, script, stream=stream, max_tokens=5000)
    assert response.status_code == (200 if stream else 500)
    assert '"error"' in response.text
    assert bystander.result().text == "unharmed"
    assert server.emitted(script) < 5000


def test_beam_search_is_left_to_vllm(server):
    answer = ask(server, "completions", None, use_beam_search=True, max_tokens=2)
    assert (answer.tokens, answer.finish) == (2, "length")


def test_the_engine_gets_no_more_stop_ids_than_its_sampler_has_room_for(server):
    """With `min_tokens`, one more would end a real worker."""
    many = list(range(20000, 20128))
    answer = ask(server, "chat", script := say("One two", many[-1], " on"), stop_token_ids=many, min_tokens=1)
    assert (answer.text, answer.stop) == ("One two", many[-1])
    assert len(server.given(script)["masked_ids"]) <= 128
