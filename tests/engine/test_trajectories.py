"""Episodes that are recorded below a trajectory's base URL."""

import asyncio
import random
from uuid import uuid4

import agents
import anthropic
import openai
import pytest

from tests.support.apis import CHATS, PATHS, ask, assistant, post, request_body, user
from tests.support.episodes import Episode
from tests.support.inside import POISON
from tests.support.live import ENDLESS, Running
from tests.support.processes import eventually
from tests.support.prompts import END, EOS, SAMPLED, TOOLS, next_turn, prompt_for
from tests.support.script import ids, say, spelled
from tests.support.server import KEY, NAME, OTHER_KEY
from tests.support.trajectories import Trajectory, sampled_in

HELLO = spelled("Hello")
"""The tokenizer would give other ids for this text."""
SLOPE = 1 / 64
AGAIN = [user("Hello"), assistant("Hello"), user("Again")]
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


@pytest.fixture
def trajectory(server):
    return Trajectory(server)


def logprobs(count):
    return [-0.5 - position * SLOPE for position in range(count)]


def reasons(rollout):
    return [(turn["finish_reason"], turn["stop_reason"]) for turn in rollout["turns"]]


def thought(text):
    return ids("<think>", *spelled(text), "</think>")


def reply_ids(rollouts):
    return [[turn["id"] for turn in rollout["turns"]] for rollout in rollouts]


# What is recorded


def test_a_rollout_is_what_the_engine_was_given_and_sampled(server, trajectory, chat_api, stream):
    replies = [*HELLO, *ids(END)], [*spelled("Bye"), *ids(END)]
    scripts = [say(*reply, slope=SLOPE, burst=burst) for reply, burst in zip(replies, (1, 3), strict=True)]
    fields = {"stream": stream} | ({} if chat_api == "messages" else {"store": False})
    answers = [
        ask(trajectory, chat_api, script, messages=messages, **fields)
        for script, messages in zip(scripts, (AGAIN[:1], AGAIN), strict=True)
    ]
    first, second = (server.given(script)["prompt"] for script in scripts)
    assert second == first + HELLO + next_turn("Again")

    (rollout,) = trajectory.rollouts()
    between = len(second) - len(first) - len(replies[0])
    expected = [*[None] * len(first), *logprobs(6), *[None] * between, *logprobs(4)]
    assert (rollout["token_ids"], rollout["logprobs"]) == (second + replies[1], expected)
    assert rollout["loss_mask"] == [int(logprob is not None) for logprob in expected]
    assert [(turn["id"], turn["start"], turn["end"]) for turn in rollout["turns"]] == [
        (answers[0].id, len(first), len(first) + 6),
        (answers[1].id, len(second), len(second) + 4),
    ]
    assert reasons(rollout) == [("stop", None)] * 2


def without_what_varies(value):
    if isinstance(value, dict):
        varies = ("id", "item_id", "created", "created_at", "completed_at", "vllm_xargs")
        return {
            name: without_what_varies(entry)
            for name, entry in value.items()
            if name not in varies and "cache" not in name
        }
    return [without_what_varies(entry) for entry in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {}),
        ("chat", {"logprobs": True}),
        ("chat", {"logprobs": True, "top_logprobs": 1}),
        ("responses", {}),
        ("responses", {"include": ["message.output_text.logprobs"], "top_logprobs": 1}),
        ("messages", {}),
    ],
)
def test_a_reply_looks_as_it_does_unrecorded(server, trajectory, api, fields, stream):
    script = say(*HELLO, END, slope=SLOPE, burst=6)

    def chunked_alike():
        """The reply takes two steps, and vLLM joins their chunks if the first has not been sent yet."""
        both = [ask(at, api, script, stream=stream, **fields).events for at in (trajectory, server)]
        return len(both[0]) == len(both[1]) and both

    recorded, plain = eventually(chunked_alike)
    assert without_what_varies(recorded) == without_what_varies(plain)
    assert trajectory.rollouts()[0]["logprobs"][-6:] == logprobs(6)


@pytest.mark.parametrize(
    ("pieces", "fields", "shown", "stayed", "afresh"),
    [
        ((*HELLO, "ST", "OP"), {"stop": "STOP"}, "Hello", HELLO, ""),
        ((*HELLO, " there"), {"stop": "re"}, "Hello the", HELLO, " the"),
        ((*HELLO, EOS), {}, "Hello", HELLO, ""),
        ((*HELLO, END), {"stop": END}, "Hello", [*HELLO, *ids(END)], ""),
        (HELLO, {"max_tokens": 5}, "Hello", HELLO, ""),
        (
            (*HELLO, "ST", "OP"),
            {"stop": "STOP", "history": {"stop_words": "keep"}},
            "Hello",
            [*HELLO, *ids("ST", "OP")],
            "STOP",
        ),
    ],
    ids=["stop", "stop inside a token", "another EOS", "the closer as a stop", "length", "kept stop"],
)
def test_only_sampled_tokens_that_stayed_are_unmasked(
    server, trajectory, pieces, fields, shown, stayed, afresh
):
    assert ask(trajectory, "chat", say(*pieces), **fields).text == shown
    assert sampled_in(*trajectory.rollouts()) == ids(*pieces)

    script, messages = say(END), [user("Hello"), assistant(shown), user("Again")]
    ask(trajectory, "chat", script, messages=messages, **fields)
    (rollout,) = trajectory.rollouts()
    first = rollout["turns"][0]
    assert rollout["token_ids"] == server.given(script)["prompt"] + ids(END)
    assert rollout["token_ids"][first["start"] :] == [
        *(HELLO + (ids("ST", "OP") if afresh == "STOP" else ids(afresh))),
        *next_turn("Again"),
        *ids(END),
    ]
    assert sampled_in(rollout) == stayed + ids(END)
    assert stayed + first["dropped_token_ids"] == ids(*pieces)


def test_choices_retries_and_edits_branch_and_a_rewritten_history_starts_anew(trajectory):
    def turn(*messages, **fields):
        return ask(
            trajectory, "chat", say(*HELLO, END, say_1=ids("Other", END)), messages=messages, **fields
        ).id

    root = turn(user("Hello"), n=2)
    tried, retried = turn(*AGAIN), turn(*AGAIN)
    after_the_other = turn(user("Hello"), assistant("Other"), user("Again"))
    edited = turn(*AGAIN, assistant("Edited"), user("More"))
    compacted = turn(user("In short: hello"), assistant("Hello"), user("More"))

    rollouts = trajectory.rollouts()
    assert reply_ids(rollouts) == [[root, leaf] for leaf in (tried, retried, after_the_other, edited)] + [
        [compacted]
    ]
    assert [rollout["turns"][0]["choice"] for rollout in rollouts] == [0, 0, 1, 0, 0]
    assert [rollout["turns"][-1]["history_fallback"] for rollout in rollouts] == [None] * 3 + ["no_note"] * 2
    assert [sampled_in(rollout).count(*ids(END)) for rollout in rollouts] == [2, 2, 2, 2, 1]


@pytest.mark.parametrize("seed", range(2))
def test_each_turn_of_a_random_tree_is_in_a_rollout_as_the_engine_logged_it(server, trajectory, seed):
    chance, transcripts, logged = random.Random(seed), [[]], {}
    for number in range(20):
        messages = [*chance.choice([*transcripts[-3:], chance.choice(transcripts)]), user(f"Next {number}.")]
        if len(messages) > 1 and chance.random() < 0.2:
            messages[-2] = assistant("Edited")
        ending = chance.choice([[END], [END], [EOS], ["ST", "OP"], [" ST", "OP"], []])
        script = say(*spelled(f"Reply {number}"), *ending, slope=SLOPE, burst=chance.choice([1, 4]))
        how = {"stream": chance.random() < 0.5, "stop": "STOP", "max_tokens": len(script["say"])}
        answer = ask(trajectory, chance.choice(CHATS), script, messages=messages, **how)
        logged[answer.id] = server.given(script)["prompt"], script["say"]
        transcripts.append([*messages, assistant(answer.text)])

    rollouts = trajectory.rollouts()
    assert {name for path in reply_ids(rollouts) for name in path} == logged.keys()
    assert max(map(len, reply_ids(rollouts))) > 2
    for rollout in rollouts:
        tokens, expected = rollout["token_ids"], [None] * len(rollout["token_ids"])
        for turn in rollout["turns"]:
            start, end = turn["start"], turn["end"]
            assert (tokens[:start], tokens[start:end] + turn["dropped_token_ids"]) == logged[turn["id"]]
            expected[start:end] = logprobs(end - start)
        assert rollout["logprobs"] == expected
        assert rollout["loss_mask"] == [int(logprob is not None) for logprob in expected]


def test_text_that_is_tokenized_again_is_never_called_sampled(trajectory):
    """Even where it comes to the very ids that were sampled."""
    ask(trajectory, "chat", say("Hello", END))
    ask(trajectory, "chat", say(END), messages=AGAIN, chat_template_kwargs={"unused": 1})
    first, second = trajectory.rollouts()
    assert second["token_ids"][: len(first["token_ids"])] == first["token_ids"]
    assert (sampled_in(second), second["turns"][0]["history_fallback"]) == (ids(END), "changed")


def test_it_is_not_guessed_which_sibling_sampled_its_closer(trajectory):
    for budget in (len(HELLO) + 1, len(HELLO)):
        ask(trajectory, "chat", say(*HELLO, END), max_tokens=budget)
    ask(trajectory, "chat", say(END), messages=AGAIN)
    last = trajectory.rollouts()[-1]
    assert (sampled_in(last), last["turns"][0]["history_fallback"]) == (ids(END), "ambiguous")


def test_a_prompt_that_vllm_has_truncated_is_a_root(server, trajectory):
    ask(trajectory, "chat", say(*HELLO, END))
    ask(trajectory, "chat", script := say(END), messages=AGAIN, truncate_prompt_tokens=12)
    _, root = trajectory.rollouts()
    assert (root["token_ids"], sampled_in(root)) == (server.given(script)["prompt"] + ids(END), ids(END))


@pytest.mark.parametrize("way", ["conversation", "previous_response_id"])
def test_a_stored_history_is_recorded_like_a_resent_one(trajectory, way):
    client = openai.OpenAI(base_url=trajectory.base_url, api_key=KEY)
    fields = {way: client.conversations.create().id} if way == "conversation" else {}
    first = ask(trajectory, "responses", say(*HELLO, END), **fields)
    second = ask(
        trajectory, "responses", say(*HELLO, END), messages=[user("Again")], **fields or {way: first.id}
    )
    assert client.responses.retrieve(second.id).output_text == "Hello"
    assert [sampled_in(rollout) for rollout in trajectory.rollouts()] == [[*HELLO, *ids(END)] * 2]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_conversations_that_read_alike_each_go_on_from_their_own_ids(server, trajectory, api):
    replies = {server.openai().conversations.create().id: reply for reply in (HELLO, ids("Hello"))}
    for conversation, reply in replies.items():
        ask(trajectory, api, say(*reply, END), conversation=conversation)
    for conversation in replies:
        ask(trajectory, api, say(END), messages=[user("Again")], conversation=conversation)
    assert list(map(sampled_in, trajectory.rollouts())) == [
        ids(*reply, END, END) for reply in replies.values()
    ]


def test_a_background_response_is_recorded(trajectory):
    announced = ask(trajectory, "responses", say(*HELLO, END, step_ms=20), background=True)
    assert reply_ids(trajectory.settled()) == [[announced.id]]


def test_a_call_is_told_as_one(trajectory):
    ask(trajectory, "chat", say(CALL, END), tools=TOOLS)
    assert reasons(*trajectory.rollouts()) == [("tool_calls", None)]


@pytest.mark.parametrize("keeps", [("reasoning", "calls", "items"), ()], ids=["all", "visible text"])
def test_a_tool_loop_is_one_rollout_whatever_the_harness_resends(tuned, chat_api, stream, keeps):
    trajectory, harness = Trajectory(tuned), Episode(chat_api, user("Q"), keeps, stream=stream)
    replies = [[*thought("a"), *ids(CALL)], [*thought("b"), *HELLO], [*thought("c"), *HELLO]]
    assert [harness.turn(trajectory, *reply) for reply in replies] == [(True, None)] * 3
    assert sampled_in(*trajectory.rollouts()) == [token for reply in replies for token in ids(*reply, END)]


@pytest.mark.parametrize("store", [False, True], ids=["sealed", "referred to"])
def test_a_reply_that_is_resent_without_its_thoughts_text_is_told_from_its_sibling(tuned, store):
    trajectory, replies = Trajectory(tuned), [say(*thought(plan), *HELLO, END) for plan in "AB"]
    for output in [ask(trajectory, "responses", one, store=store).events[0]["output"] for one in replies]:
        sealed = {"type": "reasoning", "id": "rs_0", "summary": []}
        sealed["encrypted_content"] = output[0].get("encrypted_content")
        references = [{"type": "item_reference", "id": item["id"]} for item in output]
        resent = references if store else [sealed, AGAIN[1]]
        ask(trajectory, "responses", say(END), messages=[AGAIN[0], *resent, AGAIN[2]], store=store)
    assert list(map(sampled_in, trajectory.rollouts())) == [one["say"] + ids(END) for one in replies]


def test_a_prefill_is_masked_and_the_next_turn_goes_on_from_it(trajectory):
    ask(trajectory, "messages", say(*HELLO, END), messages=[user("Q"), assistant("Well,")])
    ask(trajectory, "messages", say(END), messages=[user("Q"), assistant("Well,Hello"), user("Again")])
    assert sampled_in(*trajectory.rollouts()) == ids(*HELLO, END, END)


@pytest.mark.parametrize(("length", "is_forced"), [(1023, False), (1024, True)])
def test_the_end_of_a_thought_that_a_budget_forced_is_masked(tuned, chat_api, length, is_forced):
    """Anthropic's API allows no smaller budget."""
    anthropics = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    budget = anthropics if chat_api == "messages" else {"thinking_token_budget": 1024}
    script, trajectory = say(*thought("a" * length), *HELLO, END, burst=128), Trajectory(tuned)
    ask(trajectory, chat_api, script, max_tokens=2000, **budget)
    (rollout,) = trajectory.rollouts()
    assert rollout["token_ids"][-len(script["say"]) :] == script["say"]
    assert rollout["loss_mask"][-8:] == [1, int(not is_forced), *[1] * 6]
    assert (rollout["logprobs"][-7] is None) == is_forced


def test_a_trailing_slash_does_not_lead_out_of_the_trajectory(trajectory, chat_api):
    body = request_body(chat_api, say(END))
    answer = trajectory.http.post(PATHS[chat_api] + "/", json=body, follow_redirects=True).raise_for_status()
    assert reply_ids(trajectory.rollouts()) == [[answer.json()["id"]]]


def test_rendering_gives_the_sampled_ids_and_records_nothing(trajectory, chat_api):
    ask(trajectory, chat_api, say(*HELLO, END))
    body = request_body(chat_api, say(), messages=AGAIN)
    rendered = trajectory.http.post(f"{PATHS[chat_api]}/render", json=body).raise_for_status().json()
    (rollout,) = trajectory.rollouts()
    assert rendered["token_ids"] == rollout["token_ids"][:-1] + next_turn("Again")


@pytest.mark.parametrize(
    "change",
    [{"tools": TOOLS}, {"messages": [{"role": "system", "content": "Be brief."}, *AGAIN]}],
    ids=["tools", "instructions"],
)
def test_a_change_at_the_top_of_the_prompt_starts_a_new_root(trajectory, change):
    first = ask(trajectory, "chat", say(*HELLO, END))
    second = ask(trajectory, "chat", say(END), **{"messages": AGAIN, **change})
    assert reply_ids(trajectory.rollouts()) == [[first.id], [second.id]]


def test_truncation_starts_a_new_root_each_time_that_it_drops_more(trajectory):
    messages, by_dropped = [], {}
    for number in range(10):
        messages.append(user(f"{number}:" + " word" * 700))
        fields = {"messages": messages, "truncation": "auto", "max_tokens": 4096}
        reply = post(trajectory, "chat", say(*HELLO, END), **fields).json()
        by_dropped.setdefault(reply["dropped_turns"], []).append(reply["id"])
        messages.append(assistant("Hello"))
    assert 1 < len(by_dropped) < 6
    assert reply_ids(trajectory.rollouts()) == list(by_dropped.values())


def test_replies_with_the_very_same_ids_count_as_the_latest(trajectory):
    earlier, latest = (ask(trajectory, "chat", say(*HELLO, END)).id for _ in range(2))
    following = ask(trajectory, "chat", say(END), messages=AGAIN).id
    assert reply_ids(trajectory.rollouts()) == [[earlier], [latest, following]]


def test_half_a_character_is_dropped_when_the_next_turn_follows(trajectory):
    half = ids("🦜")[:-1]
    shown = ask(trajectory, "chat", say(*HELLO, *half), max_tokens=len(HELLO + half)).text
    ask(trajectory, "chat", say(END), messages=[user("Hello"), assistant(shown), user("Again")])
    (rollout,) = trajectory.rollouts()
    assert (sampled_in(rollout), rollout["turns"][0]["dropped_token_ids"]) == (HELLO + ids(END), half)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"stop": "ll"}, ("stop", "ll")),
        ({"stop_token_ids": HELLO[-1:]}, ("stop", HELLO[-1])),
        ({"max_tokens": 2}, ("length", None)),
        ({}, ("error", None)),
    ],
    ids=["a stop", "a stop token", "the budget", "a failure"],
)
def test_an_ending_is_told_in_the_words_of_chat_completions(trajectory, chat_api, fields, why):
    post(trajectory, chat_api, say(*HELLO, POISON), **fields)
    assert reasons(*trajectory.settled()) == [why]


# Turns that are cut


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_stored_reply_that_is_continued_has_no_closer_in_between(server, trajectory, api):
    fields = {"conversation": server.openai().conversations.create().id}
    first = prompt_for(trajectory, [user("Q")], api, *HELLO, max_tokens=len(HELLO), **fields)
    ask(trajectory, api, say(*HELLO, END), messages=[], continue_final_message=True, **fields)
    (rollout,) = trajectory.rollouts()
    assert (rollout["token_ids"], sampled_in(rollout)) == (first + ids(*HELLO * 2, END), ids(*HELLO * 2, END))


def test_a_cancelled_turn_says_so_and_can_be_continued(trajectory, chat_api):
    running = Running(trajectory, chat_api)
    running.entry(tokens=3)
    assert trajectory.read() | {"running_turns": 1, "lost_turns": 0, "rollouts": []} == trajectory.read()
    answer = running.cancel()
    (cut,) = trajectory.rollouts()
    assert (reasons(cut), len(sampled_in(cut))) == ([("length", "cancelled")], answer.tokens)

    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    ask(trajectory, "chat", say(*HELLO, END), messages=[user("Hello"), assistant(answer.text)], **going_on)
    (whole,) = trajectory.rollouts()
    assert whole["token_ids"] == cut["token_ids"] + HELLO + ids(END)
    assert whole["loss_mask"] == cut["loss_mask"] + [1] * 6


def test_a_turn_whose_client_hung_up_says_so(server, trajectory, chat_api):
    script = say(*HELLO, step_ms=20)
    body = request_body(chat_api, script, stream=True, max_tokens=ENDLESS)
    with server.http.stream("POST", trajectory.path + PATHS[chat_api], json=body) as response:
        next(line for line in response.iter_lines() if '"o"' in line or 'lo"' in line)
    (rollout,) = trajectory.settled()
    assert (reasons(rollout), sampled_in(rollout)[:5]) == ([("length", "disconnect")], HELLO)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_turn_that_was_kept_after_a_hang_up_is_gone_on_from(server, trajectory, api):
    conversation = server.openai().conversations.create().id
    script = say(*HELLO, step_ms=20)
    fields = {"stream": True, "max_tokens": ENDLESS, "on_disconnect": "keep"}
    body = request_body(api, script, conversation=conversation, **fields)
    with server.http.stream("POST", trajectory.path + PATHS[api], json=body) as response:
        next(line for line in response.iter_lines() if '"o"' in line or 'lo"' in line)
    (cut,) = trajectory.settled()
    ask(trajectory, api, say(END), messages=[user("Again")], conversation=conversation)
    (whole,) = trajectory.rollouts()
    assert reasons(whole) == [("length", "disconnect"), ("stop", None)]
    assert sampled_in(whole) == sampled_in(cut) + ids(END)


@pytest.mark.parametrize(
    ("script", "fields", "why"),
    [
        ({"step_ms": 20}, {"max_time": 0.3}, "deadline"),
        ({"cycle": 1, "burst": 16}, {}, "repetition_detected"),
    ],
)
def test_a_turn_that_the_gateway_cut_says_why(trajectory, script, fields, why):
    answer = ask(trajectory, "chat", say(" round and round", **script), max_tokens=ENDLESS, **fields)
    (rollout,) = trajectory.rollouts()
    assert (reasons(rollout), len(sampled_in(rollout))) == ([("length", why)], answer.tokens)


def test_a_request_that_is_refused_leaves_nothing(trajectory, chat_api):
    assert post(trajectory, chat_api, say(), messages=[user("word " * 9000)]).status_code == 400
    assert trajectory.settled() == []


# Whose it is


def test_notes_belong_to_their_trajectory_alone(server, trajectory):
    ours, theirs = ([user(uuid4().hex), assistant("Hello"), user("Again")] for _ in range(2))
    ask(trajectory, "chat", say(*HELLO, END), messages=ours[:1])
    ask(server, "chat", say(*HELLO, END), messages=theirs[:1], history=SAMPLED)
    for at, messages in ((server, ours), (Trajectory(server), ours), (trajectory, theirs)):
        assert prompt_for(at, messages, history=SAMPLED) == prompt_for(server, messages)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": f"Bearer {OTHER_KEY}"}, 404),
    ],
)
def test_nobody_else_can_read_add_or_delete(server, trajectory, headers, status):
    responses = [
        server.http.get(trajectory.path, headers=headers),
        server.http.delete(trajectory.path, headers=headers),
        trajectory.http.get("/v1/models", headers=headers),
        *(post(trajectory, api, say(END), headers=headers) for api in ("chat", "responses", "messages")),
    ]
    assert ([response.status_code for response in responses], trajectory.rollouts()) == ([status] * 6, [])


def test_a_trusted_header_names_its_owner(tuned):
    made = tuned.http.post("/v1/trajectories", headers={"X-Tenant": "one"}).json()
    for tenant, status in (("one", 200), ("another", 404)):
        assert (
            tuned.http.get(f"{made['base_url']}/models", headers={"X-Tenant": tenant}).status_code == status
        )


def test_a_deleted_trajectory_is_gone_and_its_running_turn_is_still_answered(server, trajectory):
    running = Running(trajectory)
    running.entry()
    deleted = server.http.delete(trajectory.path).json()
    assert deleted == {"id": trajectory.id, "object": "trajectory.deleted", "deleted": True}
    assert running.cancel(server).stop == "cancelled"
    refusal = post(trajectory, "messages", say(END))
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (404, "not_found_error")
    assert (
        server.http.get(trajectory.path).status_code == server.http.delete(trajectory.path).status_code == 404
    )


@pytest.mark.parametrize(
    ("api", "fields", "named"),
    [
        ("completions", {}, "no other API"),
        ("chat", {"history": {"tokens": "canonical"}}, "runs under `sampled`"),
        ("chat", {"history": {"stop_words": "drop"}}, "runs under `sampled`"),
        ("chat", {"use_beam_search": True}, "Beam search"),
        ("chat", {"messages": AGAIN, "history": {"strict": True}}, "no_note"),
    ],
)
def test_what_cannot_be_recorded_is_refused(trajectory, api, fields, named):
    response = post(trajectory, api, say(END), **fields)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


def test_a_batch_is_refused(trajectory):
    response = trajectory.http.post(f"{PATHS['chat']}/batch", json={"messages": [[user("Q")]]})
    assert (response.status_code, "no other API" in response.json()["error"]["message"]) == (400, True)


def test_it_is_stored_apart_from_the_conversations_and_responses_below_it(server, trajectory):
    client = openai.OpenAI(base_url=trajectory.base_url, api_key=KEY)
    deleted, kept = (client.conversations.create().id for _ in range(2))
    answers = [ask(trajectory, "responses", say(*HELLO, END), conversation=one) for one in (deleted, kept)]
    client.conversations.delete(deleted)
    assert reply_ids(trajectory.rollouts()) == [[answer.id] for answer in answers]
    server.http.delete(trajectory.path).raise_for_status()
    assert server.openai().responses.retrieve(answers[1].id).output_text == "Hello"
    assert len(server.openai().conversations.items.list(kept).data) == 2


def test_a_repeat_is_not_answered_from_another_trajectory(server, trajectory):
    script, headers = say(END), {"Idempotency-Key": uuid4().hex}
    responses = [
        post(at, "responses", script, headers=headers) for at in (trajectory, trajectory, Trajectory(server))
    ]
    assert [response.is_success for response in responses] == [True, True, False]
    assert len(trajectory.rollouts()) == 1


def test_the_base_url_is_the_one_that_the_client_used(server):
    headers = {"Host": "llm.example.org", "X-Forwarded-Proto": "https"}
    made = server.http.post("/v1/trajectories", headers=headers).json()
    assert made["base_url"] == f"https://llm.example.org/v1/trajectories/{made['id']}/v1"


# Real clients


@pytest.mark.parametrize("suffix", ["", "/v1"])
def test_anthropics_sdk_is_recorded_and_counts_the_sampled_ids(server, trajectory, suffix):
    client = anthropic.Anthropic(base_url=trajectory.base_url.removesuffix(suffix), auth_token=KEY)
    script = {"vllm_xargs": say(*HELLO, END)}
    client.messages.create(model=NAME, max_tokens=9, messages=AGAIN[:1], extra_body=script)
    counted = client.messages.count_tokens(model=NAME, messages=AGAIN).input_tokens
    client.messages.create(model=NAME, max_tokens=9, messages=AGAIN, extra_body=script)
    (rollout,) = trajectory.rollouts()
    assert [turn["start"] for turn in rollout["turns"]][1:] == [counted]


@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_sixteen_episodes_of_the_agents_sdk_that_look_alike_each_get_their_own_ids(tuned, model):
    @agents.function_tool
    def look() -> str:
        return "Steps over a fence."

    async def run(trajectory, streamed):
        async with openai.AsyncOpenAI(base_url=trajectory.base_url, api_key=KEY) as client:
            agent = agents.Agent(name="Walker", model=model(NAME, client), tools=[look])
            how = {"run_config": agents.RunConfig(tracing_disabled=True)}
            if not streamed:
                return (await agents.Runner.run(agent, "What is a stile?", **how)).final_output
            result = agents.Runner.run_streamed(agent, "What is a stile?", **how)
            async for _ in result.stream_events():
                pass
            return result.final_output

    async def run_all():
        return await asyncio.gather(*(run(trajectory, n % 2) for n, trajectory in enumerate(trajectories)))

    trajectories = [Trajectory(tuned) for _ in range(16)]
    calls = [say("<think>", *spelled(f"plan {n}."), "</think>", CALL, END) for n in range(16)]
    answers = [say("<think>", *spelled(f"found {n}"), "</think>", *HELLO, END) for n in range(16)]
    cues = {"What is a stile?": calls} | {f"plan {n}.": [answers[n]] for n in range(16)}
    with tuned.cued(cues):
        assert asyncio.run(run_all()) == ["Hello"] * 16

    rollouts = [rollout for trajectory in trajectories for rollout in trajectory.rollouts()]
    assert sorted((rollout["token_ids"], sampled_in(rollout)) for rollout in rollouts) == sorted(
        (tuned.given(answer)["prompt"] + answer["say"], call["say"] + answer["say"])
        for call, answer in zip(calls, answers, strict=True)
    )
