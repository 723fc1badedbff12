"""The events of background responses, on every store."""

import asyncio
import json
import random
from itertools import cycle
from unittest.mock import AsyncMock

import pytest

from tests.support.apis import events_of
from tests.unit.sessions.turns import OWNER, Metered, Turn, take
from turnstile.api.resume import resumed
from turnstile.errors import StoreFull, Unavailable, Unsettled
from turnstile.sessions.events import events_in
from turnstile.sessions.session import Sessions, Storage
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio

ITEM = {"type": "message", "id": "msg", "role": "assistant", "status": "in_progress", "content": []}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("turnstile.api.resume._LAST_BATCH_TIME", 0)
    monkeypatch.setattr("turnstile.api.resume.PERIOD", 0.01)


class Stream:
    """A background turn, whose events are written when the test says so."""

    @classmethod
    async def begin(cls, sessions, conversation=None):
        self = cls()
        self.turn = await Turn(sessions, Storage(conversation, store=True, background=True), "Hi").begin()
        self.id, self.log, self.count = self.turn.id, self.turn.session.log(), 0
        self.add("response.output_item.added", item=ITEM)
        self.add("response.content_part.added")
        return self

    def add(self, kind, **fields):
        self.log.add(json.dumps({"type": kind, "sequence_number": self.count, "output_index": 0, **fields}))
        self.count += 1

    def say(self, text):
        for letter in text:
            self.add("response.output_text.delta", delta=letter)


async def flush(sessions):
    await sessions.responses.events.close()


async def so_far(sessions, stream):
    return (await sessions.responses.poll(OWNER, stream.id))["output"][0]["content"][0]["text"]


async def logged(store):
    folders = [await store.read_folder(folder) async for page in store.scan() for folder in page]
    batches = [value for folder in folders for name, value in folder.items() if name.startswith("events:")]
    return [event for batch in batches for event in events_in(batch)]


async def test_many_streams_share_one_write_and_a_poll_reads_only_what_is_new(store):
    here, there = (Sessions(Metered(store), Settings()) for _ in range(2))
    streams = [await Stream.begin(here) for _ in range(8)]
    await flush(here)
    here.store.write = write = AsyncMock(wraps=store.write)
    for _ in range(40):
        for stream in streams:
            stream.say("ab")
        await flush(here)
    # Lease renewals are writes too, but they put no value.
    assert [len(call.args[0]) for call in write.call_args_list if call.args[0][0].put] == [8] * 40
    costs = []
    for _ in range(2):
        there.store.work.clear()
        assert await so_far(there, streams[0]) == "ab" * 40
        costs.append(there.store.work["bytes"])
    assert costs[1] < costs[0] / 4
    await asyncio.gather(*(stream.turn.end() for stream in streams))


@pytest.mark.parametrize("deleted", ["response", "conversation"])
@pytest.mark.parametrize("running", [True, False])
async def test_events_go_with_their_response_and_those_of_others_are_still_written(store, deleted, running):
    here = Sessions(store, Settings())
    conversation = (await here.conversations.create(OWNER, {}, [])).id
    doomed, other = await Stream.begin(here, conversation), await Stream.begin(here)
    doomed.say("x")
    await flush(here)
    if not running:
        await doomed.turn.end()
    assert "x" in [event.get("delta") for event in await logged(store)]
    if deleted == "response":
        await here.responses.delete(OWNER, doomed.id)
    else:
        await here.conversations.delete(OWNER, conversation)
    doomed.say("x")
    other.say("y")
    await flush(here)
    assert [event["delta"] for event in await logged(store) if "delta" in event] == ["y"]
    await asyncio.gather(doomed.turn.session.close(), other.turn.end())


async def test_events_do_not_change_when_their_response_expires(store):
    here = Sessions(store, Settings(store_ttl=1000))
    stream = await Stream.begin(here)
    await stream.turn.end()
    await flush(here)
    (left,) = [ttl async for page in store.scan("response:") for ttl in page.values()]
    assert (len(await logged(store)), 900 < left < 1100) == (2, True)


@pytest.mark.parametrize("error", [Unsettled, StoreFull])
async def test_a_write_that_fails_loses_and_doubles_nothing(store, error):
    here, there = Sessions(Metered(store), Settings()), Sessions(store, Settings())
    stream = await Stream.begin(here)
    stream.say("a")
    await flush(here)

    async def failing(changes, expect):
        if error is Unsettled:
            await store.write(changes, expect)
        raise error

    here.store.write = failing
    stream.say("b")
    await flush(here)
    assert await so_far(there, stream) == ("ab" if error is Unsettled else "a")
    del here.store.write
    stream.say("c")
    for _ in range(2):
        await flush(here)
    assert await so_far(there, stream) == "abc"
    await stream.turn.end()


async def test_a_log_that_breaks_off_is_completed_from_its_response(store):
    here = Sessions(store, Settings())
    stream = await Stream.begin(here)
    stream.say("Ye")
    await flush(here)
    await stream.turn.end("Yes.")

    async def after(number):
        events = events_of("".join([page async for page in resumed(here, OWNER, stream.id, after=number)]))
        assert [event["sequence_number"] - number for event in events] == list(range(1, len(events) + 1))
        return [event.get("delta") or event["type"].removeprefix("response.") for event in events]

    assert await after(2) == [
        "e",
        "s.",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]
    assert await after(4) == ["completed"]


async def test_a_resumed_stream_waits_out_a_failure_at_any_read(store):
    here, there = Sessions(store, Settings()), Sessions(Metered(store), Settings())
    stream = await Stream.begin(here)
    await stream.turn.end("")
    stream.add("response.completed")
    await flush(here)
    version = (await here.responses.cursor(OWNER, stream.id)).version
    fails = cycle([True, False])

    async def flaky(places):
        if next(fails):
            raise Unavailable("It is down.")
        return await store.read(places)

    there.store.read = flaky
    events = events_of("".join([page async for page in resumed(there, OWNER, stream.id, version)]))
    assert events[-1]["response"]["status"] == "completed"


async def test_a_server_that_goes_down_tells_its_followers_to_resume_again(store):
    here, there = Sessions(store, Settings()), Sessions(Metered(store), Settings())
    there.store.close = AsyncMock()  # The other replica still needs the store.
    stream = await Stream.begin(here)
    await flush(here)
    pages = resumed(there, OWNER, stream.id)
    await anext(pages)
    await there.close()
    (last,) = events_of(await anext(pages))
    assert (last["code"], "resume the stream again" in last["message"]) == ("server_error", True)
    await stream.turn.end()


async def test_a_resumed_stream_that_loses_its_store_ends_with_an_error_and_can_be_resumed(store):
    here, there = Sessions(store, Settings()), Sessions(Metered(store), Settings(commit_time=0))
    stream = await Stream.begin(here)
    await flush(here)
    pages = resumed(there, OWNER, stream.id)
    reached = events_of(await anext(pages))[-1]["sequence_number"]
    there.store.read = AsyncMock(side_effect=Unavailable("It is down."))
    assert [event["type"] async for page in pages for event in events_of(page)] == ["error"]

    await stream.turn.end()
    rest = events_of("".join([page async for page in resumed(here, OWNER, stream.id, after=reached)]))
    assert (rest[0]["sequence_number"], rest[-1]["type"]) == (reached + 1, "response.completed")


async def test_events_do_not_count_towards_the_size_of_a_conversation(store):
    here = Sessions(store, Settings(max_conversation_size=4096))
    conversation = (await here.conversations.create(OWNER, {}, [])).id
    stream = await Stream.begin(here, conversation)
    stream.add("response.output_text.delta", delta=random.Random(0).randbytes(8192).hex())
    await flush(here)
    await stream.turn.end()
    assert len(await logged(store)) == 3
    assert (await take(here, Storage(conversation), "And?")).history == ["Hi", "Yes."]
