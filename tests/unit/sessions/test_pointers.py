"""Many notes under one key."""

import asyncio
from dataclasses import replace

import pytest

from tests.unit.sessions.turns import OWNER, Metered, Turn, after, note_of
from turnstile.errors import Unavailable
from turnstile.history.notes import Likeness
from turnstile.sessions import pointers
from turnstile.sessions.session import Sessions
from turnstile.sessions.stores import Change
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio

one_store = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def replica(store):
    return Sessions(store, Settings())


async def write(sessions, name, ids, key="key", **how):
    note = replace(note_of(ids), likeness=Likeness(str(name), tokens=str(ids)))
    await sessions.notebook(owner=OWNER, **how).write(key, note, ids)


async def siblings(sessions, key="key", **how):
    notebook = sessions.notebook(owner=OWNER, **how)
    return [
        None if note.lost else await notebook.ids(name) for name, note in (await notebook.find([key])).items()
    ]


async def test_writers_on_any_replica_do_not_overwrite_each_other(store):
    await asyncio.gather(*(write(replica(store), number, [number]) for number in range(12)))
    assert sorted(await siblings(replica(store))) == [[number] for number in range(12)]


async def test_stored_responses_keep_each_others_notes_and_a_deleted_one_is_known_to_be_lost(store):
    here = replica(store)
    turns = [await Turn(replica(store), after(None), "Q", str(number)).begin() for number in range(6)]
    await asyncio.gather(*(turn.end() for turn in turns))
    key = str(hash(("Q", "Yes.")))
    assert sorted(await siblings(here, key)) == [turn.ids for turn in turns]
    await replica(store).responses.delete(OWNER, turns[0].id)
    left = await siblings(here, key)
    assert (left.count(None), sorted(filter(None, left))) == (1, [turn.ids for turn in turns[1:]])


@one_store
@pytest.mark.parametrize("private", [False, True])
async def test_siblings_are_capped_but_one_that_differs_is_always_kept(store, monkeypatch, private):
    monkeypatch.setattr(pointers, "MOST_SIBLINGS", 4)
    sessions = replica(store)
    for number, ids in enumerate([[1], [2], *[[3]] * 20]):
        await write(sessions, number, ids, private=private)
    assert await siblings(sessions, private=private) == [[2], [3], [3], [3]]
    assert len(await store.read_folder("reply:key")) <= 4 + 2


@one_store
@pytest.mark.parametrize("private", [False, True])
async def test_a_repeated_reply_is_listed_once(store, private):
    sessions = replica(store)
    for _ in range(3):
        await write(sessions, "same", [1], private=private)
    assert await siblings(sessions, private=private) == [[1]]


@one_store
@pytest.mark.parametrize("order", ["old new", "new old", "new old new", "old new old"])
async def test_the_first_release_may_write_in_between(store, order):
    for number, release in enumerate(order.split()):
        await write(replica(store), number, [number], "key" if release == "new" else "elsewhere")
        if release == "old":
            (pointer,) = await store.read([("reply:elsewhere", "newest")])
            await store.write([Change("reply:key", put={"newest": pointer}, ttl=60)])
    assert sorted(await siblings(replica(store))) == [[number] for number in range(len(order.split()))]


@one_store
async def test_lone_notes_are_found_in_two_reads(store):
    keys, metered = list("abcdefgh"), Metered(store)
    for key in keys:
        await write(replica(store), key, [1], key)
    sessions = replica(metered)
    await sessions.notebook().find(keys)
    metered.work.clear()
    assert (list(await sessions.notebook().find(keys)), metered.work["calls"]) == (keys, 2)


@one_store
async def test_an_unstored_episode_sees_stored_siblings_but_can_do_without_the_store(store, monkeypatch):
    sessions = replica(store)
    await write(sessions, "stored", [1])
    await write(sessions, "unstored", [2], private=True)
    assert await siblings(sessions, private=True) == [[1], [2]]

    async def down(places):
        raise Unavailable("Down.")

    monkeypatch.setattr(store, "read", down)
    assert await siblings(sessions, private=True) == [[2]]
    with pytest.raises(Unavailable):
        await siblings(sessions)


@one_store
async def test_a_key_keeps_its_newest_1024_siblings(store):
    sessions = replica(store)
    for number in range(1025):
        await write(sessions, number, [number], private=True)
    assert await siblings(sessions, private=True) == [[number] for number in range(1, 1025)]


@one_store
async def test_unstored_notes_stay_until_newer_ones_push_them_out(store):
    sessions = Sessions(store, Settings(store_cache_size="1MiB"))
    for number in range(100):
        await write(sessions, number, [number] * 1000, str(number), private=True)
    assert [await siblings(sessions, key, private=True) for key in ("0", "99")] == [[], [[99] * 1000]]
