"""What each store makes on its server or disk, what it needs there, and how it cleans up by itself."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
import redis

from tests.support.processes import Valkey, eventually
from tests.support.rigs import ValkeyNode
from turnstile.errors import StartError, Unavailable
from turnstile.sessions.stores import Change, open_store, sqlite
from turnstile.sessions.stores.postgres import store as postgres_store

pytestmark = pytest.mark.anyio

HOUR = 3600
PATIENT = 60
"""A timeout that a busy machine does not reach."""


def put(folder="f", ttl=HOUR):
    return [Change(folder, put={"a": b"1"}, ttl=ttl)]


@asynccontextmanager
async def opened(url):
    store = await open_store(url, PATIENT)
    try:
        yield store
    finally:
        await store.close()


def sqlite_says(path, statement):
    with closing(sqlite3.connect(path, timeout=PATIENT)) as db:
        return db.execute(statement).fetchone()[0]


async def test_sqlite_has_a_write_ahead_log_and_keeps_16_mib_in_reserve(tmp_path):
    async with opened(f"sqlite:///{tmp_path}/store.db") as store:
        await store.write(put())
        assert sqlite_says(tmp_path / "store.db", "PRAGMA journal_mode") == "wal"
        assert (tmp_path / "store.db-reserve").stat().st_size == 16 * 2**20


async def test_three_slashes_name_a_file_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened("sqlite:///data/store.db") as store:
        await store.write(put())
    assert sqlite_says(tmp_path / "data/store.db", "SELECT folder FROM entries") == "f"


@pytest.mark.parametrize("url", ["sqlite", "postgresql"], indirect=True)
async def test_expired_rows_are_deleted_again_and_again_without_being_asked_for(url, request, monkeypatch):
    module = sqlite if url.startswith("sqlite") else postgres_store
    assert module._SWEEP_EVERY == 60
    monkeypatch.setattr(module, "_SWEEP_EVERY", 0.1)

    def rows():
        if module is sqlite:
            return sqlite_says(store.location, "SELECT count(*) FROM entries")
        return int(server.sql("SELECT count(*) FROM turnstile_entries", url=url))

    server = module is postgres_store and request.getfixturevalue("postgres")
    async with opened(url) as store:
        for _ in range(2):
            await store.write([*put("kept"), *put("brief", ttl=0.01)])
            await asyncio.to_thread(eventually, lambda: rows() == 1)


async def test_postgresql_gets_three_tables_and_a_procedure_all_named_for_turnstile(postgres):
    async with opened(url := postgres.database()):
        pass
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    procedures = "SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace"
    made = [postgres.sql(query, url=url).split() for query in (tables, procedures)]
    assert [[name.partition("_")[0] for name in names] for names in made] == [
        ["turnstile"] * 3,
        ["turnstile"],
    ]


async def test_a_process_opens_at_most_20_connections_to_postgresql(postgres):
    async with opened(url := postgres.database()) as store:
        await asyncio.gather(*(store.write(put(f"f{number}")) for number in range(200)))
        ours = "application_name = 'turnstile' AND datname = current_database()"
        assert 1 < int(postgres.sql(f"SELECT count(*) FROM pg_stat_activity WHERE {ours}", url=url)) <= 20


@pytest.mark.parametrize("option", ["connect_timeout=10", "keepalives=1", "channel_binding=require"])
async def test_an_option_that_only_libpq_knows_stops_the_start(postgres, option):
    with pytest.raises(StartError, match=option.partition("=")[0]):
        await open_store(f"{postgres.database()}?{option}", PATIENT)


async def test_a_folder_in_valkey_is_a_hash_under_turnstiles_prefix(tmp_path):
    with Valkey(tmp_path) as valkey, redis.Redis("127.0.0.1", valkey.port) as admin:
        async with opened(valkey.url) as store:
            await store.write(put())
        assert admin.hgetall("turnstile:f") == {b"a": b"1"}
        assert all(key.startswith(b"turnstile:") for key in admin.scan_iter())


async def test_a_valkey_that_cannot_write_to_its_disk_can_still_be_read_but_refuses_deletes(tmp_path):
    with ValkeyNode(tmp_path, "--save", "3600 1") as node:
        async with opened(f"valkey://127.0.0.1:{node.port}") as store:
            await store.write(put())
            (tmp_path / "dump.rdb").mkdir()  # A snapshot cannot take the name of a directory.
            node.admin.bgsave()
            await asyncio.to_thread(eventually, lambda: node.says(rdb_last_bgsave_status="err"))
            with pytest.raises(Unavailable):
                await store.write([Change("f", clear=True)])
            assert await store.read([("f", "a")]) == [b"1"]
