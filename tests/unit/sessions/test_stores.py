"""One suite for all stores, and then what is particular to each."""

import asyncio
import os
import random
import sqlite3
from contextlib import closing

import pytest
import redis

from tests.support.processes import Valkey
from turnstile.errors import StartError, Unavailable
from turnstile.sessions.leases import Lease
from turnstile.sessions.stores import Change, open_store
from turnstile.sessions.stores.base import PAGE, SLACK

pytestmark = pytest.mark.anyio

HOUR = 3600
PATIENT = 60
"""A timeout that a busy machine does not reach."""


def put(folder, ttl=HOUR, **values):
    return Change(folder, put=values, ttl=ttl)


async def until_gone(store, folder):
    async with asyncio.timeout(30):
        while await store.read_folder(folder):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def scanned(store, prefix=""):
    return {folder: life async for page in store.scan(prefix) for folder, life in page.items()}


@pytest.fixture
async def replicas(url):
    stores = await asyncio.gather(*(open_store(url, PATIENT) for _ in range(3)))
    yield stores
    for store in stores:
        await store.close()


async def test_values_are_put_removed_and_cleared(store):
    await store.write([put("f", a=b"\0\xff", b=b"", c=b"3"), put("g", a=b"4")])
    assert await store.read([("f", "a"), ("f", "b"), ("f", "x"), ("x", "a")]) == [b"\0\xff", b"", None, None]
    await store.write([Change("f", remove=["a", "x"]), Change("g", clear=True, put={"z": b"5"}, ttl=HOUR)])
    assert [await store.read_folder(folder) for folder in "fgx"] == [{"b": b"", "c": b"3"}, {"z": b"5"}, {}]


@pytest.mark.parametrize(
    ("expected", "applied"),
    [
        ({"a": b"1"}, True),
        ({"a": b"2"}, False),
        ({"a": None}, False),
        ({"x": None}, True),
        ({"x": b""}, False),
    ],
)
async def test_a_write_is_all_or_nothing(store, expected, applied):
    await store.write([put("f", a=b"1")])
    expect = {("f", name): value for name, value in expected.items()}
    assert await store.write([put("g", a=b"1"), put("h", a=b"1")], expect) is applied
    assert await store.read([("g", "a"), ("h", "a")]) == [b"1" if applied else None] * 2


async def test_a_folder_expires_unless_it_is_renewed_and_is_never_revived(store):
    await store.write([put("renewed", 0.3, a=b"1"), Change("renewed", ttl=HOUR), put("idle", 0.4, a=b"1")])
    await until_gone(store, "idle")
    await store.write([Change("idle", ttl=HOUR)])
    await store.write([put("idle", b=b"2")])
    assert [await store.read_folder(folder) for folder in ("renewed", "idle")] == [{"a": b"1"}, {"b": b"2"}]


async def test_changes_to_one_folder_apply_in_order(store):
    await store.write([put("f", a=b"0"), put("g", a=b"0")])
    await store.write(
        [
            put("f", b=b"1", c=b"1"),
            Change("f", remove=["a", "b"]),
            put("f", a=b"2"),
            put("g", b=b"1"),
            Change("g", clear=True),
            put("g", c=b"2"),
        ]
    )
    assert [await store.read_folder(folder) for folder in "fg"] == [{"a": b"2", "c": b"1"}, {"c": b"2"}]


async def test_a_value_may_be_tens_of_megabytes(replicas):
    value = os.urandom(2**24) + b"owl " * 2**22
    await replicas[0].write([put("f", a=value)])
    assert await replicas[1].read([("f", "a")]) == [value]


async def test_a_scan_gives_the_live_folders_with_a_prefix_and_their_time_left(store):
    many = {f"a:{number}" for number in range(PAGE + 50)}
    odd = ["a", "a;", "A:", "b%", "b_", "b*", "b\\", "b[x]", "bé", "b🦉"]
    await store.write([*(put(folder, a=b"1") for folder in (*many, *odd)), put("a:expired", 0.01, a=b"1")])
    await until_gone(store, "a:expired")
    found = await scanned(store, "a:")
    assert found.keys() == many
    assert all(HOUR / 2 < life <= HOUR * SLACK + 1 for life in found.values())
    assert (await scanned(store)).keys() == {*many, *odd}
    assert [list(await scanned(store, prefix)) for prefix in odd[1:]] == [[prefix] for prefix in odd[1:]]


async def test_one_write_renews_many_folders_and_shortens_no_life(store):
    folders = [f"f{number}" for number in range(1000)]
    await store.write([*(put(folder, a=b"1") for folder in folders), put("lasting", 9 * HOUR, a=b"1")])
    await store.write([Change(folder, ttl=3 * HOUR) for folder in (*folders, "lasting", "absent")])
    hours = {folder: round(life / HOUR) for folder, life in (await scanned(store)).items()}
    assert hours == dict.fromkeys(folders, 3) | {"lasting": 9}


async def test_usage_grows_with_what_is_stored(store):
    before = await store.usage()
    await store.write([put("f", a=os.urandom(2_000_000))])
    after = await store.usage()
    assert after.size - before.size > 1_500_000
    assert after.capacity is None or after.capacity > after.size


async def test_of_writes_that_each_expect_the_others_place_to_be_absent_one_is_made(replicas):
    for turn in range(20):
        folders = [f"{turn}:{number}" for number in range(len(replicas))]
        writes = [
            store.write([put(own, a=b"1")], {(other, "a"): None for other in folders if other != own})
            for store, own in zip(replicas, folders, strict=True)
        ]
        assert sum(await asyncio.gather(*writes)) == 1


async def test_conditional_writes_that_cross_lose_no_update(replicas):
    """Each adds one to two counters and renews the others, in an order of its own."""
    folders = [f"f{number}" for number in range(6)]

    async def count(store, choose):
        for turn in range(1, 9):
            first, second, *others = choose.sample(folders, len(folders))
            places, made = [(first, "n"), (second, "n")], False
            while not made:
                seen = dict(zip(places, await store.read(places), strict=True))
                changes = [
                    put(folder, n=b"%d" % (int(value or 0) + 1)) for (folder, _), value in seen.items()
                ]
                made = await store.write([*changes, *(Change(o, ttl=turn * HOUR) for o in others)], seen)

    await asyncio.gather(*(count(store, random.Random(seed)) for seed, store in enumerate(replicas * 3)))
    assert sum(map(int, await replicas[0].read([(folder, "n") for folder in folders]))) == 9 * 8 * 2


async def test_of_many_processes_one_gets_a_lease(url):
    stores = await asyncio.gather(*(open_store(url) for _ in range(6)))
    leases = [Lease(store, "subject", HOUR) for store in stores]
    assert sum(await asyncio.gather(*(lease.take() for lease in leases))) == 1
    for lease, store in zip(leases, stores, strict=True):
        await lease.give_up()
        await store.close()


async def test_a_dead_holders_lease_passes_on_and_its_writes_fail(store):
    dead, heir = Lease(store, "subject", 0.1), Lease(store, "subject", HOUR)
    assert await dead.take()
    dead.forget()
    await until_gone(store, dead.place[0])
    assert await heir.take()
    assert not await store.write([put("f", a=b"1")], dead.proof)
    await heir.give_up()


async def test_a_newer_format_is_refused(url, store, request):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(store.location)) as db:
            db.execute("PRAGMA user_version = 99")
    elif url.startswith("postgresql"):
        request.getfixturevalue("postgres").sql("UPDATE turnstile_format SET version = 99", url=url)
    else:
        redis.from_url(url.replace("valkey", "redis")).set("turnstile:format", 99)
    with pytest.raises(StartError, match="has format 99"):
        await open_store(url)


async def test_sqlite_gives_space_back_and_leaves_no_trace(tmp_path):
    def contents():
        return b"".join(file.read_bytes() for file in tmp_path.iterdir() if "reserve" not in file.name)

    store = await open_store(f"sqlite:///{tmp_path}/store.db")
    await store.write([put(f"f{number}", 0.2, a=b"expired" * 10_000) for number in range(100)])
    await store.write([put("kept", a=b"1", b=b"deleted")])
    assert len(contents()) > 7_000_000
    await store.write([Change("kept", remove=["b"])])
    await until_gone(store, "f99")
    await store.sweep()
    assert len(contents()) < 100_000
    assert (b"expired" in contents(), b"deleted" in contents()) == (False, False)
    assert not (tmp_path / "store.db-reserve").read_bytes().strip(b"\0")
    await store.close()


async def test_a_locked_sqlite_file_is_unavailable_for_writing_until_it_is_free(tmp_path):
    store = await open_store(f"sqlite:///{tmp_path}/store.db")
    await store.write([put("f", a=b"1")])
    with closing(sqlite3.connect(store.location, timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(Unavailable):
            await store.write([put("f", a=b"2")])
        assert await store.read([("f", "a")]) == [b"1"]
    assert await store.write([put("f", a=b"2")])
    await store.close()


async def test_a_file_that_is_no_store_stops_the_start(tmp_path):
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    with pytest.raises(StartError, match=r"notes\.txt cannot be opened"):
        await open_store(f"sqlite:///{tmp_path}/notes.txt")


async def test_valkey_may_be_down_at_the_start_and_may_restart(tmp_path):
    with Valkey(tmp_path) as first:
        pass
    store = await open_store(first.url)
    with pytest.raises(Unavailable):
        await store.read([("f", "a")])
    for value in (b"1", b"2"):
        with Valkey(tmp_path, first.port):
            await asyncio.sleep(0.05)  # For the client to see that its old connection has closed.
            assert await store.write([put("f", a=value)])
            assert await store.read([("f", "a")]) == [value]
    await store.close()


async def test_a_password_is_not_part_of_the_location(tmp_path):
    with Valkey(tmp_path) as valkey:
        redis.Redis("127.0.0.1", valkey.port).config_set("requirepass", "secret")
        store = await open_store(valkey.url.replace("//", "//:secret@"))
        assert (store.location, await store.write([put("f", a=b"1")])) == (valkey.url, True)
        await store.close()
