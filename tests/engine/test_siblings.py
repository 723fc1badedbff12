"""Replies that look alike, as those of an RL group do, and what a client is told when history falls back."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from tests.support.apis import CHATS, PATHS, ask, assistant, events_of, post, request_body, user
from tests.support.checkpoint import prompt_ids, tokenizer
from tests.support.episodes import CALL, HEADER, Episode, choices_in
from tests.support.items import new_conversation
from tests.support.processes import eventually
from tests.support.prompts import DROP, END, GLM, KEEP, SAMPLED, TOOLS, next_turn, prompt_for
from tests.support.script import ids, say
from tests.support.server import NAME

EXACT = (True, None)
STRICT = {"strict": True}


@pytest.fixture
def question():
    return user(f"Question {uuid4().hex}?")


def plan(name):
    return f"plan of {name}", "</think>"


def text_of(episode):
    return tokenizer().decode(episode.tokens)


def at_once(server, episodes, pieces):
    with ThreadPoolExecutor(len(episodes)) as clients:
        return list(clients.map(lambda at: episodes[at].turn(server, *pieces(at)), range(len(episodes))))


@pytest.mark.parametrize("keeps", ["reasoning", "calls"])
def test_each_choice_goes_on_from_its_own_ids(tuned, stream, question, keeps):
    said = [ids(*plan(name), CALL) for name in "ABCD"]
    script = say(**{f"say_{at}": [*tokens, *ids(END)] for at, tokens in enumerate(said)})
    response = post(tuned, "chat", script, messages=[question], n=4, tools=TOOLS, stream=stream)
    replies = choices_in(events_of(response.text) if stream else [response.json()])
    for reply, tokens in zip(replies, said, strict=True):
        episode = Episode("chat", question, [keeps])
        episode.replies, episode.tokens = [reply], tuned.given(script)["prompt"] + tokens
        assert episode.turn(tuned, "</think>", "Done.") == EXACT


@pytest.mark.parametrize(
    ("api", "keeps", "fields"),
    [
        *((api, keeps, {}) for api in ("chat", "responses", "messages") for keeps in ("reasoning", "calls")),
        ("responses", "items", {}),
        ("responses", "items", {"store": False}),
        ("chat", "calls", {"store": False}),
    ],
)
def test_parallel_episodes_that_differ_only_in_a_first_thought_stay_apart(
    tuned, stream, question, api, keeps, fields
):
    episodes = [Episode(api, question, [keeps], stream=stream, **fields) for _ in range(3)]
    assert at_once(tuned, episodes, lambda at: [*plan(at), CALL]) == [EXACT] * 3
    for _ in range(2):
        assert at_once(tuned, episodes, lambda _: [*plan("all"), "Done."]) == [EXACT] * 3


def test_siblings_that_nothing_tells_apart_are_ambiguous_unless_their_ids_are_equal(
    tuned, chat_api, question
):
    first, twin, other = (Episode(chat_api, question, keeps=()) for _ in range(3))
    for episode in (first, twin):
        episode.turn(tuned, *plan("A"), CALL)
    assert first.turn(tuned, *plan("A"), "Done.") == EXACT
    other.turn(tuned, *plan("B"), CALL)
    assert twin.turn(tuned, *plan("A"), "Over.") == (False, "ambiguous")
    assert not any(name in text_of(twin) for name in ("plan of B", "plan of A</think><tool_call>"))
    assert twin.turn(tuned, *plan("A"), "Out.") == EXACT


@pytest.mark.parametrize("edited", [0, 1])
def test_edited_reasoning_is_an_edit(tuned, chat_api, question, edited):
    episode = Episode(chat_api, question)
    for number in range(2):
        episode.turn(tuned, *plan(number), CALL)
    episode.replies = json.loads(json.dumps(episode.replies).replace(f"plan of {edited}", "another plan"))
    assert episode.turn(tuned, *plan("C"), CALL) == (False, "no_note")
    assert [f"plan of {number}" in text_of(episode) for number in range(2)] == [edited > 0, False]
    assert episode.turn(tuned, *plan("D"), CALL) == EXACT


def test_a_deleted_response_is_not_taken_for_its_sibling(tuned, question):
    deleted, other = (Episode("responses", question, ["items"]) for _ in range(2))
    deleted.turn(tuned, *plan("A"), "Done.", request_id=(its_id := f"resp_{uuid4().hex}"))
    other.turn(tuned, *plan("B"), "Done.")
    tuned.openai().responses.delete(its_id)
    assert deleted.turn(tuned, *plan("A"), "Over.") == (False, "no_note")
    assert other.turn(tuned, *plan("B"), "Out.") == EXACT


def test_a_reply_that_left_no_note_is_not_taken_for_its_sibling(tuned, stream, question):
    noted, other = (Episode("responses", question, ["items"], stream=stream) for _ in range(2))
    noted.turn(tuned, *plan("A"), "Done.")
    other.turn(tuned, *plan("B"), "Done.", history={"tokens": "canonical"})
    assert other.turn(tuned, *plan("B"), "Over.") == (False, "no_note")


@pytest.mark.parametrize("form", ["sealed", "reference"])
def test_a_thought_that_comes_back_without_its_text_names_its_sibling(tuned, question, form):
    episodes = [Episode("responses", question, store=form == "reference") for _ in range(2)]
    at_once(tuned, episodes, lambda at: [*plan(at), "Done."])
    for episode in episodes:
        thought, message = episode.replies[0]
        sealed = {**thought, "id": "rs_1", "content": None}
        reference = {"type": "item_reference", "id": thought["id"]}
        episode.replies[0] = [sealed if form == "sealed" else reference, {**message, "id": "msg_1"}]
    assert at_once(tuned, episodes, lambda _: [*plan("all"), "Over."]) == [EXACT] * 2


def test_rendering_tells_siblings_apart_as_generating_does(tuned, question):
    episodes = [Episode("responses", question, ["items"]) for _ in range(2)]
    at_once(tuned, episodes, lambda at: [*plan(at), CALL])
    for episode in episodes:
        body = request_body("responses", None, messages=episode.transcript(), **episode.fields)
        rendered = tuned.http.post("/v1/responses/render", json=body).json()["token_ids"]
        assert rendered[: len(episode.tokens)] == episode.tokens


def test_a_fallback_is_in_the_reply_its_header_and_the_log(server, chat_api, stream, question):
    fields = {"history": SAMPLED, "stream": stream}
    sound = post(server, chat_api, say("A", END), messages=[question], **fields)
    assert (HEADER in sound.headers, "history_fallback" in sound.text) == (False, False)

    response = post(server, chat_api, say(END), messages=[question, assistant("B"), user("R")], **fields)
    first = events_of(response.text)[0] if stream else response.json()
    first = first.get("response") or first.get("message") or first
    assert response.headers[HEADER] == "no_note"
    assert first.get("history_fallback") == (None if chat_api == "messages" else "no_note")
    eventually(lambda: f"History fell back in request {first['id']!r}: reason=no_note" in server.log)


def test_a_default_that_gives_way_is_reported_too(tuned, stream):
    response = post(tuned, "chat", say(END), history=DROP, stream=stream)
    assert (response.headers[HEADER], response.text.count('"history_fallback":"conflict"')) == ("conflict", 1)
    unguarded = tuned.http.post(
        "/invocations", json={"model": NAME, "messages": [user("Q")], "max_tokens": 1}
    )
    assert (unguarded.headers[HEADER], unguarded.json()["history_fallback"]) == ("route", "route")


@pytest.mark.parametrize("policy", [SAMPLED, KEEP])
def test_strict_refuses_a_fallback_by_its_reason(server, chat_api, stream, question, policy):
    fields = {"history": policy | STRICT, "stream": stream}
    for reply, status in [(None, 200), ("A", 200), ("B", 400)]:
        messages = [question, assistant(reply), user("R")] if reply else [question]
        response = post(server, chat_api, say("A", END), messages=messages, **fields)
        assert response.status_code == status
    assert "`no_note`" in response.json()["error"]["message"]


def test_strict_refuses_where_a_default_would_give_way(tuned):
    response = post(tuned, "chat", say(END), history=DROP | STRICT)
    assert (response.status_code, "`conflict`" in response.text) == (400, True)


def test_sampled_ids_that_vllm_cuts_are_a_fallback(server, question):
    post(server, "chat", say("A", END), messages=[question], history=SAMPLED)
    fields = {"messages": [question, assistant("A"), user("R")], "truncate_prompt_tokens": 8}
    assert post(server, "chat", say(END), history=SAMPLED, **fields).headers[HEADER] == "truncated"
    assert post(server, "chat", say(END), history=SAMPLED | STRICT, **fields).status_code == 400


@pytest.mark.parametrize(
    "route",
    [
        "/v1/messages/count_tokens",
        "/v1/responses/input_tokens",
        *(f"{PATHS[api]}/render" for api in CHATS),
    ],
)
def test_a_route_that_counts_or_renders_tells_of_a_fallback_in_its_header(tuned, question, route):
    resent = {"input" if "responses" in route else "messages": [question, assistant("A"), user("R")]}
    response = tuned.http.post(route, json={"model": NAME, "max_tokens": 1, **resent})
    assert (response.status_code, response.headers.get(HEADER)) == (200, "no_note")


def test_a_batch_tells_of_a_fallback_in_its_header(tuned):
    response = tuned.http.post(f"{PATHS['chat']}/batch", json={"messages": [[user("Q")]], "max_tokens": 1})
    assert (response.status_code, response.headers.get(HEADER)) == (200, "route")


@pytest.mark.parametrize(
    "change",
    [{"chat_template": GLM}, {"kv_transfer_params": {"prompt_token_ids": [1000] * 200}}],
    ids=["another template", "other ids"],
)
def test_a_prompt_that_cannot_begin_with_the_sampled_ids_has_changed(server, question, change):
    post(server, "chat", say("A", END), messages=[question], history=SAMPLED)
    fields = {"messages": [question, assistant("A"), user("R")], "history": SAMPLED, **change}
    assert post(server, "chat", say(END), **fields).headers.get(HEADER) == "changed"


@pytest.mark.parametrize("link", ["conversation", "previous_response_id"])
def test_stored_histories_that_read_alike_are_never_ambiguous(server, question, link):
    replies, links = [ids("hel", "lo"), ids("he", "llo")], []
    for reply in replies:
        on = {link: new_conversation(server)} if link == "conversation" else {}
        first = ask(server, "responses", say(*reply, END), messages=[question], history=SAMPLED, **on)
        links.append(on or {link: first.id})
    for reply, on in zip(replies, links, strict=True):
        given = prompt_for(server, [user("R")], "responses", history=SAMPLED | STRICT, **on)
        assert given == prompt_ids([question]) + reply + next_turn("R")
