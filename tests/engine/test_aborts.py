"""Disconnects, stalls, cancels, deadlines and loops."""

import time

import pytest

from tests.support.apis import PATHS, ask, ended, events_of, post, read, request_body, user
from tests.support.live import ENDLESS, Running, engine_full, live
from tests.support.processes import eventually
from tests.support.script import ids, say
from tests.support.server import OTHER_KEY
from tests.support.sockets import raw_request, read_response

OTHER = {"Authorization": f"Bearer {OTHER_KEY}"}
EMPTY = {"turns": 0, "requests": 0, "parents": 0, "ids": 0}


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(server):
    yield
    eventually(lambda: server.http.get("/tables").json() == EMPTY)


def aborts(server, cause):
    return server.metric("turnstile_aborts_total", cause=cause)


def test_a_client_that_hangs_up_frees_the_engine_and_is_counted(server, api, stream):
    before, script = aborts(server, "disconnect"), say(step_ms=20)
    with raw_request(server, PATHS[api], request_body(api, script, stream=stream, max_tokens=ENDLESS)):
        server.given(script)
    assert server.emitted(script) < 100
    assert aborts(server, "disconnect") == before + 1


def test_a_hang_up_frees_every_choice_of_every_prompt(server, stream):
    before, script = server.metrics(), say(step_ms=20)
    body = request_body("completions", script, stream=stream, max_tokens=ENDLESS, n=2, prompt=["A", "B"])
    with raw_request(server, PATHS["completions"], body):
        eventually(lambda: len(server.events(script, "start")) == 4)
    assert server.emitted(script, choices=4) < 100
    after = server.metrics()
    for name, count in [("turnstile_aborts_total", 1), ("turnstile_endings_total", 4)]:
        assert after(name, cause="disconnect") - before(name, cause="disconnect") == count


def test_a_deadline_also_ends_the_prompts_that_have_yet_to_reach_the_engine(server):
    before = server.metric("turnstile_aborts_total", cause="deadline")
    response = post(server, "completions", say(step_ms=20), prompt=["A"] * 400, max_time=0.001)
    assert [choice["stop_reason"] for choice in response.json()["choices"]] == ["deadline"] * 400
    assert server.metric("turnstile_aborts_total", cause="deadline") == before + 1


def test_a_hang_up_takes_a_request_out_of_the_queue(server, api, stream):
    script = say()
    with engine_full(server):
        body = request_body(api, script, stream=stream)
        with raw_request(server, PATHS[api], body, headers={"X-Request-Id": "queued"}):
            eventually(lambda: (live(server, "queued") or {}).get("prompt_tokens"))
        eventually(lambda: not live(server, "queued"))
    ask(server, "chat", say(), max_tokens=2)
    assert not server.events(script, "start")


def test_a_reply_that_ends_by_itself_is_no_abort(server, api, stream):
    before = server.metric("turnstile_aborts_total")
    ask(server, api, say("A", "<|endoftext|>"), stream=stream)
    assert server.metric("turnstile_aborts_total") == before


def test_a_reader_that_stalls_is_cut_and_can_still_collect_its_text(server, api):
    before, script = aborts(server, "stalled"), say(step_ms=3)
    body = request_body(api, script, stream=True, max_tokens=ENDLESS)
    with raw_request(server, PATHS[api], body, receive_buffer=1024) as connection:
        made = server.emitted(script)
        answer = read(api, events_of(read_response(connection)[1]))
    assert 0 < answer.tokens <= made < ENDLESS
    assert len(answer.text.split()) == answer.tokens
    assert (answer.finish, answer.stop) == ended(api, "stalled")
    assert aborts(server, "stalled") == before + 1


def test_a_reader_that_never_comes_back_is_dropped(server):
    script = say(step_ms=3)
    body = request_body("chat", script, stream=True, max_tokens=ENDLESS)
    with raw_request(server, PATHS["chat"], body, receive_buffer=1024):
        assert server.emitted(script) < ENDLESS
        eventually(lambda: server.http.get("/tables").json() == EMPTY)


@pytest.mark.parametrize("by", ["id", "request_id"])
def test_a_cancelled_reply_keeps_its_text_and_usage(server, api, stream, by):
    before = server.metrics()
    running = Running(server, api, "Hi", " #", stream=stream, stop="# never")
    name = running.entry(tokens=2)[by]
    assert server.http.post(f"/v1/requests/{name}/cancel").status_code == 200
    answer = running.answer.result()
    assert answer.text.startswith("Hi #")
    assert len(answer.text.split()) == answer.tokens
    assert (answer.finish, answer.stop) == ended(api, "cancelled")
    assert by != "id" or answer.id == name
    server.emitted(running.script)
    after = server.metrics()
    for metric, labels, count in [
        ("turnstile_aborts_total", {"cause": "cancelled"}, 1),
        ("turnstile_aborted_generated_tokens_total", {"cause": "cancelled"}, answer.tokens),
        ("turnstile_aborted_prompt_tokens_total", {}, len(server.given(running.script)["prompt"])),
        ("vllm:request_success_total", {"finished_reason": "length"}, 1),
    ]:
        assert after(metric, **labels) - before(metric, **labels) == count
    assert server.log.count(f"Aborted request '{answer.id}': cause=cancelled") == 1


def test_the_engine_stops_within_two_steps(server, stream):
    before = server.metric("turnstile_abort_release_seconds_count")
    running = Running(server, stream=stream, step_ms=300)
    running.entry()
    received = running.cancel().tokens
    assert server.emitted(running.script) - received <= 2
    eventually(lambda: server.metric("turnstile_abort_release_seconds_count") > before)


def test_a_queued_request_can_be_cancelled(server, api, stream):
    with engine_full(server):
        running = Running(server, api, stream=stream)
        running.entry(tokens=0)
        answer = running.cancel()
    assert (answer.text, answer.tokens, answer.finish, answer.stop) == ("", 0, *ended(api, "cancelled"))
    assert not server.events(running.script, "start")


@pytest.mark.parametrize(
    ("api", "fields"), [("chat", {"logprobs": True}), ("completions", {"logprobs": 1, "echo": True})]
)
def test_a_queued_request_for_several_choices_and_logprobs_can_be_cancelled(server, stream, api, fields):
    with engine_full(server):
        running = Running(server, api, stream=stream, n=2, **fields)
        running.entry(tokens=0)
        answer = running.cancel()
    choices = [choice for event in answer.events for choice in event["choices"] if choice["finish_reason"]]
    assert [choice["stop_reason"] for choice in choices] == ["cancelled"] * 2


def test_a_prefill_can_be_cancelled(server, stream):
    running = Running(server, stream=stream, step_ms=500, messages=[user(f"{time.time()} " + "word " * 7000)])
    server.given(running.script)
    assert running.cancel().tokens == server.emitted(running.script) == 0


def test_only_its_owner_sees_or_cancels_a_request(server):
    ours, theirs = Running(server, name="same"), Running(server, name="same", headers=OTHER)
    reply_id = ours.entry()["id"]
    theirs.entry()
    assert len(server.http.get("/v1/requests").json()["data"]) == 1
    assert ours.cancel().stop == "cancelled"
    assert server.http.post(f"/v1/requests/{reply_id}/cancel").status_code == 404
    assert theirs.entry(tokens=theirs.entry()["generated_tokens"] + 2)
    assert theirs.cancel().stop == "cancelled"


def test_a_trusted_header_names_the_owner(tuned):
    running = Running(tuned, headers={"X-Tenant": "a"})
    running.entry()
    cancel = f"/v1/requests/{running.name}/cancel"
    assert tuned.http.post(cancel, headers={"X-Tenant": "b"}).status_code == 404
    assert tuned.http.post(cancel, headers={"X-Tenant": "a", **OTHER}).status_code == 200
    assert running.answer.result().stop == "cancelled"


def test_a_cancel_hits_every_retry_of_an_id_and_no_longer_id(server):
    first, retry, longer = (Running(server, name=name) for name in ("r1", "r1", "r10"))
    for running in (first, retry, longer):
        server.given(running.script)
    assert (first.cancel().stop, retry.answer.result().stop) == ("cancelled", "cancelled")
    assert longer.entry(tokens=longer.entry()["generated_tokens"] + 2)
    longer.cancel()


def test_a_foreground_response_is_cancelled_through_its_own_route(server, stream):
    running = Running(server, "responses", stream=stream, store=False)
    response_id = running.entry()["id"]
    assert server.http.post(f"/v1/responses/{response_id}/cancel", headers=OTHER).status_code == 404
    cancelled = server.openai().responses.cancel(response_id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", running.answer.result().text)


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {}),
        ("chat", {"stream": True}),
        ("responses", {}),
        ("responses", {"stream": True, "background": True}),
    ],
    ids=str,
)
def test_a_turn_is_cancelled_through_its_conversation_by_its_owner(server, api, fields):
    client = server.openai()
    conversation = client.conversations.create().id
    cancel = f"/v1/conversations/{conversation}/cancel"
    running = Running(server, api, conversation=conversation, **fields)
    running.entry()
    assert "no such conversation" in server.http.post(cancel, headers=OTHER).text
    cancelled = server.http.post(cancel).json()
    stored, _ = client.conversations.items.list(conversation)
    answer = running.answer.result()
    assert (cancelled["id"], answer.stop, stored.content[0].text) == (answer.id, "cancelled", answer.text)
    again = server.http.post(cancel)
    assert (again.status_code, again.json()["error"]["code"]) == (404, "no_running_turn")


def test_max_time_cuts_a_reply(server, api, stream):
    script = say("Hi", step_ms=20)
    answer = ask(server, api, script, stream=stream, max_tokens=ENDLESS, max_time=0.3)
    assert (answer.finish, answer.stop) == ended(api, "deadline")
    assert len(answer.text.split()) == answer.tokens


def test_a_deadline_that_passes_before_the_engine_has_the_request_still_cuts_it(server, api, stream):
    answer = ask(server, api, say(step_ms=20), stream=stream, max_tokens=ENDLESS, max_time=1e-6)
    assert (answer.finish, answer.stop) == ended(api, "deadline")


def test_a_deadline_cuts_every_chat_of_a_batch(server):
    body = request_body("chat", say(step_ms=20), messages=[[user("A")], [user("B")]], max_tokens=ENDLESS)
    choices = server.http.post(f"{PATHS['chat']}/batch", json=body | {"max_time": 0.1}).json()["choices"]
    assert [choice["stop_reason"] for choice in choices] == ["deadline"] * 2


def test_invocations_have_deadlines_too(server):
    body = request_body("chat", say(step_ms=20), max_tokens=ENDLESS, max_time=0.1)
    assert read("chat", [server.http.post("/invocations", json=body).json()]).stop == "deadline"


def test_an_invocation_has_no_owner_to_cancel_it_but_a_hang_up_frees_the_engine(server):
    before, script = aborts(server, "disconnect"), say(step_ms=20)
    body = request_body("chat", script, max_tokens=ENDLESS)
    with raw_request(server, "/invocations", body, headers={"X-Request-Id": "invoked"}):
        server.given(script)
        assert server.http.post("/v1/requests/invoked/cancel").status_code == 404
    assert (server.emitted(script) < ENDLESS, aborts(server, "disconnect")) == (True, before + 1)


def test_beam_search_cannot_be_cancelled_but_ends_with_a_hang_up_and_is_not_counted(server):
    before = server.metrics()

    def added(name):
        return server.metric(name) - before(name)

    body = request_body("completions", None, use_beam_search=True, max_tokens=ENDLESS)
    with raw_request(server, PATHS["completions"], body, headers={"X-Request-Id": "beams"}):
        eventually(lambda: added("vllm:generation_tokens_total"))
        assert server.http.post("/v1/requests/beams/cancel").status_code == 404
    eventually(lambda: server.http.get("/tables").json() == EMPTY)
    assert added("vllm:generation_tokens_total") < ENDLESS
    assert (added("turnstile_endings_total"), added("turnstile_aborts_total")) == (0, 0)


def test_the_operators_ceiling_beats_a_longer_max_time(tuned):
    assert ask(tuned, "completions", say(step_ms=20), max_tokens=ENDLESS, max_time=3600).stop == "deadline"


def test_a_loop_is_cut_and_the_engine_freed(server, api, stream):
    before, script = aborts(server, "repetition_detected"), say("again ", "and ", cycle=1, burst=4, step_ms=1)
    answer = ask(server, api, script, stream=stream, max_tokens=ENDLESS)
    assert (answer.finish, answer.stop) == ended(api, "repetition_detected")
    assert answer.tokens <= 1024
    assert server.emitted(script) < ENDLESS
    assert aborts(server, "repetition_detected") == before + 1


def test_a_loop_in_one_choice_spares_the_other(server):
    script = say("again", cycle=1, burst=8, say_1=list(range(1000, 3000)))
    choices = ask(server, "chat", script, n=2, max_tokens=1500).events[0]["choices"]
    assert [choice["stop_reason"] for choice in choices] == ["repetition_detected", None]


@pytest.mark.parametrize(
    "fields",
    [
        {"loop_guard": False},
        {"ignore_eos": True},
        {"repetition_detection": {"max_pattern_size": 1, "min_pattern_size": 1, "min_count": 5000}},
    ],
)
def test_the_loop_guard_can_be_turned_off(server, fields):
    answer = ask(server, "chat", say(*ids("a", "b"), cycle=1, burst=8), max_tokens=1200, **fields)
    assert (answer.tokens, answer.stop) == (1200, None)


@pytest.mark.parametrize(
    "fields",
    [
        {"ignore_eos": True},
        {"repetition_detection": {"max_pattern_size": 1, "min_pattern_size": 1, "min_count": 5000}},
    ],
)
def test_a_request_that_asks_for_the_loop_guard_has_it_whatever_else_it_says(server, fields):
    script = say(" again and", cycle=1, burst=64)
    answer = ask(server, "chat", script, max_tokens=1200, loop_guard=True, **fields)
    assert answer.stop == "repetition_detected"


def test_the_loop_guard_waits_for_min_tokens(server):
    answer = ask(server, "chat", say(" again and", cycle=1, burst=64), max_tokens=2000, min_tokens=1500)
    assert (answer.stop, answer.tokens > 1500) == ("repetition_detected", True)


def test_vllms_own_loop_detection_is_reported_in_openais_words(server):
    detection = {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 5}
    answer = ask(server, "chat", say("a", cycle=1), repetition_detection=detection)
    assert (answer.finish, answer.stop) == ("length", "repetition_detected")


def test_an_operator_can_have_loops_only_counted(tuned):
    before = tuned.metric("turnstile_loops_total")
    assert ask(tuned, "completions", say("a", cycle=1, burst=8), max_tokens=1200).tokens == 1200
    assert tuned.metric("turnstile_loops_total") == before + 1
