"""What a long history costs: in work for each turn, in the store, and in memory."""

import gc
import random
import tracemalloc
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.sessions.turns import OWNER, Metered, after, everything, note_of, take
from turnstile.errors import Refusal
from turnstile.sessions.items import from_messages
from turnstile.sessions.segments import Segment
from turnstile.sessions.session import Sessions, Storage
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio

one_store = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def prose(seed, length=400):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length))


async def turns(sessions, way, count, instructions=""):
    conversation, turn = (await sessions.conversations.create(OWNER, {}, [])).id, None
    for number in range(count):
        storage = after(turn) if way == "chain" else Storage(conversation, store=True)
        earlier, turn = turn, await take(sessions, storage, prose(number), instructions.format(number))
        assert turn.found == (earlier and earlier.ids)
        yield turn


@one_store
@pytest.mark.parametrize("instructions", ["", "It is {:03} o'clock."], ids=["steady", "clock"])
@pytest.mark.parametrize("way", ["conversation", "chain"])
async def test_a_turn_costs_the_store_no_more_late_than_early(store, way, instructions):
    metered, work = Metered(store), []
    async for _ in turns(Sessions(metered, Settings()), way, 100, instructions):
        work.append(metered.work.copy())
        metered.work.clear()
    early, late = work[40], work[-1]  # By then, a link names as many ancestors as it ever will.
    assert late.pop("bytes") < 1.02 * early.pop("bytes")
    assert late == early


@pytest.mark.parametrize("way", ["conversation", "chain"])
async def test_another_process_gets_the_same_ids_from_patches(store, way):
    *_, last = [turn async for turn in turns(Sessions(store, Settings()), way, 12, "It is {} o'clock.")]
    storage = last.session.storage if way == "conversation" else after(last)
    assert (await take(Sessions(store, Settings()), storage, "And now?")).found == last.ids


@one_store
@pytest.mark.parametrize("way", ["conversation", "chain"])
async def test_the_size_limit_counts_all_that_a_history_has_stored(store, way):
    limit = 100_000
    with pytest.raises(Refusal, match="limit of 100000 bytes"):
        async for _ in turns(Sessions(store, Settings(max_conversation_size=limit)), way, 100, "{}"):
            pass
    assert 0.9 * limit < len(await everything(store)) < 1.1 * limit


@one_store
@pytest.mark.parametrize("length", [5, 5000])
async def test_the_caches_take_no_more_memory_than_they_are_given(store, length):
    size, writer, conversations = 2**20, Sessions(store, Settings()), []
    for _ in range(30):
        messages = [{"role": "user", "content": prose(n, length)} for n in range(100 if length < 100 else 20)]
        conversations.append((await writer.conversations.create(OWNER, {}, from_messages(messages))).id)
    tracemalloc.start()
    try:
        sessions = Sessions(store, Settings(store_cache_size=size))
        for number, conversation in enumerate(conversations):
            await sessions.conversations.load(OWNER, conversation)
            ids = list(range(1000, 6000))
            await sessions.notebook(private=True).write(str(number), note_of(ids), ids)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        del sessions
        gc.collect()
        held -= tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.6 * size < held <= size


@one_store
async def test_a_chain_that_fills_most_of_the_cache_is_read_once_by_each_of_its_branches(store):
    sessions, turn = Sessions(store, Settings()), None
    for number in range(70):
        turn = await take(sessions, after(turn), prose(number, 10_000))
    metered = Metered(store)
    responses, read = Sessions(metered, Settings(store_cache_size=3 * 2**19)).responses, []
    branches = [await take(sessions, after(turn), question) for question in ("One?", "Another?")]
    for branch in branches * 3:
        metered.work.clear()
        chain = await responses.chain(OWNER, branch.id)
        assert (len(chain.entries), chain.entries[-1].items[0]["content"][0]["text"]) == (71, branch.question)
        read.append(metered.work["bytes"])
    assert read[0] > 700_000 > 20 * max(read[1:])


pieces = st.lists(st.lists(st.integers(0, 2**32 - 1), max_size=40), min_size=1, max_size=6)


@given(pieces, st.data())
def test_a_patch_gives_back_its_ids(pieces, data):
    some = st.lists(st.sampled_from(pieces), max_size=8)
    old, new = (array("I", [token for piece in data.draw(some) for token in piece]) for _ in range(2))
    patch = Segment.decode(Segment.patch(("folder", "ids"), old, new).encode())
    assert patch.after(old) == new
