"""A background response's stream is resumed, and polling shows its output so far."""

from collections import Counter
from itertools import islice

import openai
import pytest

from tests.support.apis import ask, events_of, post
from tests.support.inside import POISON
from tests.support.items import function
from tests.support.live import ENDLESS
from tests.support.open_responses import assert_conforms
from tests.support.processes import eventually
from tests.support.prompts import END, TOOLS
from tests.support.script import say
from tests.support.server import NAME, OTHER_KEY
from turnstile.api.replay import replayed
from turnstile.sessions.progress import Progress

CALL = '<tool_call>\n{"name": "look", "arguments": {"word": "owl"}}\n</tool_call>'
THOUGHT = ("<think>", "Hm.", "</think>")


@pytest.fixture
def client(server):
    return server.openai()


def start(client, script, **fields):
    fields = {"input": "Hi", "background": True, "max_output_tokens": ENDLESS, **fields}
    return client.responses.create(model=NAME, extra_body={"vllm_xargs": script}, **fields)


def resume(server, response_id, **query):
    return events_of(server.http.get(f"/v1/responses/{response_id}", params={"stream": True, **query}).text)


@pytest.mark.parametrize(
    "pieces",
    [(*THOUGHT, "Well.", CALL, END), (*THOUGHT, "No end"), ("A", POISON)],
    ids=["completed", "incomplete", "failed"],
)
def test_a_stream_that_has_ended_is_given_again_from_any_event(tuned, pieces):
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    first = ask(tuned, "responses", say(*pieces, step_ms=5), background=True, stream=True, tools=tools)
    assert resume(tuned, first.id) == first.events
    for after in (-1, 0, 4, len(first.events) - 2, len(first.events) - 1, 10**6):
        assert resume(tuned, first.id, starting_after=after) == first.events[after + 1 :]
    assert_conforms(*first.events, tuned.http.get(f"/v1/responses/{first.id}").json())


@pytest.mark.parametrize(
    "tool", [function("look"), {"type": "custom", "name": "look"}], ids=["call", "custom"]
)
def test_wherever_a_log_breaks_off_the_rest_adds_up_to_the_same_stream(tuned, tool):
    script = say(*THOUGHT, "Well", " then.", CALL.replace("word", "input"), END, step_ms=3)
    first = ask(tuned, "responses", script, background=True, stream=True, tools=[tool]).events

    def summed(events):
        """The text of each kind of delta, and the count of each other event."""
        sums = Counter()
        for event in events:
            key = event["type"], event.get("item_id"), event.get("output_index")
            sums[key] = sums.get(key, "") + event["delta"] if "delta" in event else sums[key] + 1
        return dict(sums)

    for count in (0, *range(2, len(first))):
        sent = Progress()
        sent.take(first[:count])
        rest = replayed(first[-1]["response"], sent, count)
        assert summed([*first[:count], *rest]) == summed(first)
        if tool["type"] == "function":  # The schema has no other tools.
            assert_conforms(*rest[:-1])


def test_the_sdk_takes_up_a_stream_where_it_left_off(client):
    with start(client, say("Good", step_ms=10), stream=True, max_output_tokens=80) as stream:
        events = list(islice(stream, 8))
    response_id, after = events[0].response.id, events[-1].sequence_number
    events += client.responses.retrieve(response_id, stream=True, starting_after=after)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert (events[-1].response, len(text.split())) == (client.responses.retrieve(response_id), 80)


def test_the_sdks_helper_follows_a_response_that_was_never_streamed(client):
    started = start(client, say("One", " two", END, step_ms=100))
    with client.responses.stream(response_id=started.id, starting_after=1) as stream:
        assert stream.get_final_response().output_text == "One two"


def test_polling_shows_the_output_so_far(tuned):
    client = tuned.openai()
    response_id = start(client, say(*THOUGHT, "Good", step_ms=10)).id

    def longer_than(text):
        polled = client.responses.retrieve(response_id)
        return len(polled.output_text) > len(text) and polled

    early = eventually(lambda: longer_than(""))
    later = eventually(lambda: longer_than(early.output_text))
    final = client.responses.cancel(response_id)
    assert (later.status, later.output[0].content[0].text) == ("in_progress", "Hm.")
    assert [item.status for item in later.output] == ["completed", "in_progress"]
    assert later.output_text.startswith(early.output_text)
    assert final.output_text.startswith(later.output_text)
    assert list(client.responses.retrieve(response_id, stream=True))[-1].response == final
    assert_conforms(*(one.to_dict() for one in (early, later, final)))


def test_deleting_its_conversation_ends_a_resumed_stream(server, client):
    conversation = client.conversations.create().id
    response_id = start(client, say(step_ms=20), conversation=conversation).id
    with client.responses.retrieve(response_id, stream=True) as stream:
        next(stream)
        client.conversations.delete(conversation)
        with pytest.raises(openai.APIError, match="no such response"):
            list(stream)
    server.http.post(f"/v1/requests/{response_id}/cancel").raise_for_status()


def test_only_its_owner_resumes_a_stream_and_only_a_background_one(server):
    background, plain = (
        post(server, "responses", say(END), background=on).json()["id"] for on in (True, False)
    )
    with pytest.raises(openai.NotFoundError):
        server.openai(OTHER_KEY).responses.retrieve(background, stream=True)
    with pytest.raises(openai.BadRequestError, match="background"):
        server.openai().responses.retrieve(plain, stream=True)
    with pytest.raises(openai.BadRequestError, match="starting_after"):
        server.openai().responses.retrieve(background, stream=True, starting_after=-2)
