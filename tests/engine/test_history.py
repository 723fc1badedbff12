"""What the engine is given when a client resends its transcript."""

import json
from uuid import uuid4

import pytest

from tests.support.apis import PATHS, ask, assistant, post, user
from tests.support.checkpoint import prompt_ids, tokenizer
from tests.support.prompts import DROP, END, EOS, GLM, KEEP, SAMPLED, TOOLS, next_turn, prompt_for
from tests.support.script import ids, say
from tests.support.server import NAME, OTHER_KEY
from turnstile.templates import SHIPPED

BLOCK = 16

# It loops over the content, so vLLM passes it parts: none for null, but one for "".
RESULTS_IN_THE_SAME_TURN = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}{% else %}"
    "<|im_start|>{{ m.role }}\n{% for part in m.content %}{{ part.text }}{% endfor %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '</s>' if m.tool_calls else '<|im_end|>' }}{% endif %}"
    "{{ '<|im_end|>' if m.role == 'tool' and loop.previtem.content }}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|im_start|>assistant\n{% endif %}"
)
ALTERNATING = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Roles must alternate') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:"
)


@pytest.fixture
def question():
    """Unlike any other test's, so that no note is shared."""
    return user(f"Question {uuid4().hex}?")


def fallbacks(server, reason):
    return server.metric("turnstile_history_fallbacks_total", reason=reason)


@pytest.mark.parametrize("leftover", ["", END, EOS, f"{END}\n", f"{END}{EOS}"])
def test_a_marker_left_on_a_reply_is_written_once_by_the_template(server, chat_api, stream, leftover):
    before = server.metric("turnstile_markers_repaired_total")
    given = prompt_for(server, [user("Q"), assistant(f"A{leftover}"), user("R")], chat_api, stream=stream)
    assert given == prompt_ids([user("Q"), assistant("A"), user("R")])
    assert server.metric("turnstile_markers_repaired_total") - before == leftover.count("<")


def test_a_reply_resent_in_parts_as_an_sdk_dumps_it_is_repaired_too(server):
    parts = [{"type": "text", "text": "A"}, {"type": "text", "text": f"B{END}"}]
    reply = {"role": "assistant", "content": parts, "refusal": None, "audio": None}
    assert prompt_for(server, [user("Q"), reply, user("R")]) == prompt_ids(
        [user("Q"), assistant("A\nB"), user("R")]
    )


def test_only_the_end_of_a_reply_is_touched(server):
    messages = [user(f"Q{END}"), assistant(f"A{END}B"), user(f"R{EOS}")]
    assert tokenizer().decode(prompt_for(server, messages)) == tokenizer().decode(prompt_ids(messages))


def test_baichuan2_is_not_made_to_forget(server):
    messages = [user("Q"), assistant("A film.</s>"), user("R")]
    given = prompt_for(server, messages, chat_template=SHIPPED["baichuan2"].read_text())
    assert given == ids("<reserved_106>Q<reserved_107>A film.<reserved_106>R<reserved_107>")


def test_a_reply_that_is_being_continued_stays_open(server):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    given = prompt_for(server, [user("Q"), assistant(f"A{END}")], **fields)
    assert given == ids(f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\nA")


def test_counting_tokens_sees_the_same_prompt(server):
    messages = [user("Q"), assistant(f"A{END}"), user("R")]
    counted = server.http.post("/tokenize", json={"model": NAME, "messages": messages}).json()
    assert counted["tokens"] == prompt_for(server, messages)


def test_a_long_transcript_from_the_piece_cache_has_the_same_ids(server, chat_api, question):
    messages = [question]
    for turn in range(3):
        messages += [assistant(f"\n\né {turn} " * 200), user(" more ")]
        assert prompt_for(server, messages, chat_api) == prompt_ids(messages)
    assert "no safe place to split" not in server.log


def test_keep_remembers_a_stop_word_that_the_client_never_saw(server, chat_api, stream, question):
    script = say("Action: look\n", "Observation:", " made up")
    first = ask(
        server, chat_api, script, messages=[question], stream=stream, stop="Observation:", history=KEEP
    )
    resent = [question, assistant(first.text), user("owl")]
    kept = [question, assistant("Action: look\nObservation:"), user("owl")]
    assert prompt_for(server, resent, chat_api, history=KEEP) == prompt_ids(kept)
    assert prompt_for(server, resent, chat_api) == prompt_ids(resent)


def test_under_keep_an_opener_never_stands_twice(server, question):
    fields = {"chat_template": GLM, "history": KEEP}
    ask(server, "chat", say("A", "<|user|>"), messages=[question], stop="<|user|>", **fields)
    resent = [question, assistant("A"), user("R")]
    assert prompt_for(server, resent, **fields) == prompt_ids(resent, GLM)


def test_drop_leaves_out_the_terminator_of_replies_only(server, chat_api):
    given = prompt_for(server, [user("Q"), assistant("A"), user("R")], chat_api, history=DROP)
    assert tokenizer().decode(given) == (
        f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\nA\n<|im_start|>user\nR{END}\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("pieces", "fields", "history", "remembered"),
    [
        (["hel", "lo", END], {}, SAMPLED, ["hel", "lo"]),
        (["hel", "lo", EOS], {}, SAMPLED, ["hel", "lo"]),
        (["hel", "lo", "!"], {"max_tokens": len(ids("hel", "lo"))}, SAMPLED, ["hel", "lo"]),
        (["hel", "lo", " world"], {"stop": "ld"}, SAMPLED, ["hel", "lo", " wor"]),
        (["hel", "lo", " world"], {"stop": "ld"}, SAMPLED | KEEP, ["hel", "lo", " world"]),
    ],
    ids=["end of turn", "an EOS that the template omits", "length", "stop inside a token", "keep"],
)
def test_sampled_ids_reach_the_next_prompt(
    server, chat_api, stream, question, pieces, fields, history, remembered
):
    script = say(*pieces)
    first = ask(server, chat_api, script, messages=[question], stream=stream, history=history, **fields)
    given = prompt_for(server, [question, assistant(first.text), user("R")], chat_api, history=history)
    assert given == server.given(script)["prompt"] + ids(*remembered) + next_turn("R")


def test_under_sampled_all_but_the_last_block_is_a_cache_hit(server, question):
    messages, known = [question], 0
    before = server.metrics()
    for turn in range(3):
        script = say(*["hel", "lo", " "] * 20, END)
        answer = ask(server, "chat", script, messages=messages, history=SAMPLED)
        given = server.given(script)
        assert given["cached"] >= known - BLOCK
        known = len(given["prompt"]) + answer.tokens
        messages += [assistant(answer.text), user(f"Turn {turn}")]
    after = server.metrics()
    assert after("turnstile_prompt_cached_ratio_count") - before("turnstile_prompt_cached_ratio_count") == 3
    assert after("turnstile_prompt_cached_ratio_sum") - before("turnstile_prompt_cached_ratio_sum") > 1


def test_an_operators_default_keeps_reasoning_and_tool_calls_as_sampled(tuned, stream, question):
    call = '{"name":"look",  "arguments":{"word":"owl"}}'
    pieces = ["hel", "lo", "</think>", "<tool_call>", call, "</tool_call>"]
    script = say(*pieces, END)
    ask(tuned, "chat", script, messages=[question], stream=stream, tools=TOOLS)
    function = {"name": "look", "arguments": json.dumps({"word": "owl"})}
    resent = [
        question,
        {"role": "assistant", "tool_calls": [{"id": "any", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "any", "content": "a bird"},
    ]
    result = f"{END}\n<|im_start|>tool\na bird{END}\n<|im_start|>assistant\n"
    assert prompt_for(tuned, resent, tools=TOOLS) == tuned.given(script)["prompt"] + ids(*pieces, result)


def test_an_edit_branches_from_the_last_turn_that_still_matches(server, question):
    first = prompt_for(server, [question], "chat", "hel", "lo", END, history=SAMPLED)
    messages = [question, assistant("hello"), user("R")]
    prompt_for(server, messages, "chat", "wor", "ld", END, history=SAMPLED)
    before = fallbacks(server, "no_note")
    given = prompt_for(server, [*messages, assistant("edited"), user("S")], history=SAMPLED)
    assert given == first + ids("hel", "lo") + next_turn("R") + ids("edited") + next_turn("S")
    assert fallbacks(server, "no_note") == before + 1


def test_each_choice_has_its_own_note_and_no_note_is_guessed_among_several(server, question):
    ask(server, "chat", say("hel", "lo", END), messages=[question], history=SAMPLED)
    script = say("he", "llo", END, say_1=ids("wor", "ld", END))
    ask(server, "chat", script, messages=[question], history=SAMPLED, n=2)
    before = fallbacks(server, "ambiguous")
    for pieces in (("hello",), ("wor", "ld")):
        given = prompt_for(server, [question, assistant("".join(pieces)), user("R")], history=SAMPLED)
        assert given == prompt_ids([question]) + ids(*pieces) + next_turn("R")
    assert fallbacks(server, "ambiguous") == before + 1


def test_siblings_that_differ_only_in_how_they_ended_give_one_prompt(server, question):
    for ending, budget in ((END, 9), (EOS, 9), (END, 2)):
        ask(server, "chat", say("hel", "lo", ending), messages=[question], history=SAMPLED, max_tokens=budget)
    given = prompt_for(server, [question, assistant("hello"), user("R")], history={**SAMPLED, "strict": True})
    assert given == prompt_ids([question]) + ids("hel", "lo") + next_turn("R")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"headers": {"Authorization": f"Bearer {OTHER_KEY}"}}, "no_note"), ({"tools": TOOLS}, "changed")],
    ids=["another owner", "other tools"],
)
def test_ids_that_cannot_be_used_fall_back_and_are_counted(server, question, fields, reason):
    ask(server, "chat", say("hel", "lo", END), messages=[question], history=SAMPLED)
    resent, before = [question, assistant("hello"), user("R")], fallbacks(server, reason)
    assert prompt_for(server, resent, history=SAMPLED, **fields) == prompt_ids(
        resent, tools=fields.get("tools")
    )
    assert fallbacks(server, reason) == before + 1


def test_sampled_falls_back_for_an_instruction_that_vllm_moves_to_the_top(server, question):
    ask(server, "chat", say("hel", "lo", END), messages=[question], history=SAMPLED)
    before, rest = fallbacks(server, "template"), [question, assistant("hello"), user("R")]
    resent = [*rest[:2], {"role": "developer", "content": "Be brief."}, rest[2]]
    given = prompt_for(server, resent, history=SAMPLED)
    assert given == prompt_ids([{"role": "system", "content": "Be brief."}, *rest])
    assert fallbacks(server, "template") == before + 1


def test_sampled_does_not_close_a_turn_that_null_content_leaves_open(server, question):
    fields = {"history": SAMPLED, "tools": TOOLS, "chat_template": RESULTS_IN_THE_SAME_TURN}
    script = say('<tool_call>{"name":"look","arguments":{}}</tool_call>', "</s>")
    reply = ask(server, "chat", script, messages=[question], **fields).events[0]["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Rain"}
    given = prompt_for(server, [question, reply, result], **fields)
    assert reply["content"] is None
    assert given == server.given(script)["prompt"] + script["say"] + ids("Rain")


def test_a_question_that_follows_no_reply_is_served_though_the_roles_must_alternate(server):
    call = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "call", "content": "Rain"}
    messages = [user("P"), user("Q"), {**assistant(None), "tool_calls": [call]}, result, user("R")]
    assert prompt_for(server, messages, chat_template=ALTERNATING) == ids(
        f"user: P\n\nQ{END}assistant: {END}tool: Rain{END}user: R{END}assistant:"
    )


def test_nothing_is_noted_under_the_defaults(server, question):
    ask(server, "chat", say("hel", "lo", END), messages=[question])
    resent = [question, assistant("hello"), user("R")]
    assert prompt_for(server, resent, history=SAMPLED) == prompt_ids(resent)


def test_the_prompt_text_shows_the_sampled_prompt(server, question):
    ask(server, "chat", say("A", "<|user|>", END), messages=[question], history=SAMPLED)
    resent = [question, assistant("A"), user("R")]
    answer = ask(server, "chat", say(END), messages=resent, history=SAMPLED, return_prompt_text=True)
    assert f"A<|user|>{END}" in answer.events[0]["prompt_text"]


def test_what_cannot_be_honoured_is_refused(server):
    image = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])
    unguarded = {"model": NAME, "messages": [user("Q")], "history": KEEP}
    for response, cause in [
        (post(server, "chat", history=SAMPLED | DROP), "`drop`"),
        (post(server, "chat", history=SAMPLED, messages=[image], stream=True), "media"),
        (post(server, "completions", history=KEEP), "raw completion"),
        (server.http.post("/invocations", json=unguarded), "this route"),
    ]:
        assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_an_operators_default_gives_way_and_is_counted(tuned):
    before = fallbacks(tuned, "conflict")
    assert post(tuned, "chat", say(END), history=DROP).status_code == 200
    assert fallbacks(tuned, "conflict") == before + 1


@pytest.mark.parametrize("history", [KEEP, SAMPLED], ids=["keep", "sampled"])
@pytest.mark.parametrize(
    ("route", "fields"),
    [("/batch", {"messages": [[user("Q")]]}), ("", {"messages": [user("Q")], "use_beam_search": True})],
    ids=["a batch", "beam search"],
)
def test_a_request_that_leaves_no_note_cannot_name_a_policy_that_needs_one(server, history, route, fields):
    response = server.http.post(PATHS["chat"] + route, json={"max_tokens": 1, "history": history, **fields})
    assert (response.status_code, "this route" in response.json()["error"]["message"]) == (400, True)


def test_an_empty_reply_that_a_chat_resends_is_still_a_turn(server):
    messages = [user("Q"), assistant(""), user("R")]
    assert prompt_for(server, messages) == prompt_ids(messages)
