"""What is particular to PostgreSQL: logins, locks, failovers, poolers and a full disk."""

import asyncio
import os
import signal
import subprocess
import traceback
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from uuid import uuid4

import asyncpg
import pytest

from tests.support.postgres import Postgres, run, unprivileged
from tests.support.processes import Process, Valkey, eventually, free_port, listening, program
from turnstile.errors import StartError, StoreFull, Unavailable, Unsettled
from turnstile.sessions.room import try_store
from turnstile.sessions.stores import Change, open_store

pytestmark = pytest.mark.anyio

HOUR = 3600
PLACE = ("f", "a")
PATIENT, IMPATIENT = 60, 0.5
"""Timeouts: one that a busy machine does not reach, and one for the tests that wait it out."""


def put(value, folder="f", ttl=HOUR):
    return [Change(folder, put={"a": value}, ttl=ttl)]


@asynccontextmanager
async def opened(url, timeout=PATIENT):  # noqa: ASYNC109
    store = await open_store(url, timeout)
    try:
        yield store
    finally:
        await store.close()


async def retried(call, *arguments):
    async with asyncio.timeout(60):
        while True:
            with suppress(Unavailable):
                return await call(*arguments)
            await asyncio.sleep(0.02)


@asynccontextmanager
async def holding(url, statement):
    """Another client's transaction, which stays open."""
    connection = await asyncpg.connect(url)
    await connection.execute(f"BEGIN; {statement}")
    yield
    await connection.close()


@pytest.fixture
def url(postgres):
    return postgres.database()


def new_user(postgres, url, options=""):
    """An ordinary user with the password s3cret@/, and `url` as that user."""
    name = f"user_{uuid4().hex[:12]}"
    postgres.sql(f"CREATE USER {name} PASSWORD 's3cret@/' {options}")
    return name, url.replace("postgres@", f"{name}:s3cret%40%2F@")


def new_owner(postgres, url, options=""):
    name, own_url = new_user(postgres, url, options)
    postgres.sql(f"ALTER DATABASE {url.rpartition('/')[2]} OWNER TO {name}")
    return own_url


async def test_an_ordinary_user_works_and_its_password_is_not_shown(postgres, url):
    own_url = new_owner(postgres, url)
    as_an_option = own_url.replace(":s3cret%40%2F", "") + "?password=s3cret@/"
    for spelling in (own_url, own_url.replace("%40", "@"), as_an_option.replace("postgresql:", "postgres:")):
        async with opened(spelling) as store:
            assert await store.write(put(b"1"))
            assert store.location.partition("://")[2] == url.partition("@")[2]


async def test_once_the_tables_exist_a_user_needs_no_right_to_create(postgres, url, store):
    name, own_url = new_user(postgres, url)
    postgres.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {name}", url=url)
    async with opened(own_url) as limited:
        assert await limited.write(put(b"1"))


async def test_a_user_that_may_only_read_can_export_but_cannot_serve(postgres, url, store):
    name, own_url = new_user(postgres, url)
    postgres.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}", url=url)
    async with opened(own_url) as reader:
        assert await reader.read([PLACE]) == [None]
    with pytest.raises(StartError, match="permission denied"):
        await try_store(own_url)


@pytest.fixture(scope="module")
def visitor(postgres):
    """The URL of a user who may log in, but has no other right."""
    return new_user(postgres, postgres.database())[1]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("", "", "permission denied for schema public"),
        ("s3cret", "s3cret-not", "password authentication failed"),
        ("//user_", "//nobody_", "password authentication failed"),
        ("/test_", "/absent_", 'database "absent_.*" does not exist'),
        ("?", "?search_path=absent", "no schema has been selected"),
        ("?", "?colour=red", 'unrecognized configuration parameter "colour"'),
        ("?", "?work_mem=lots", 'invalid value for parameter "work_mem"'),
        ("?", "?sslmode=maybe", "`sslmode` parameter must be one of"),
        ("?", "?sslmode=require", "rejected SSL upgrade"),
        ("?", "?sslmode=verify-ca&sslrootcert=absent.crt", "No such file"),
        ("?", "?password:s3cret", "cannot be read"),
        ("?", "?s3cret@host=a", "cannot be read"),
        ("%2F", "/", "must be percent-encoded"),
        (":s3cret", ":1/s3cret", "must be percent-encoded"),
    ],
)
async def test_a_url_that_can_never_work_stops_the_start(visitor, old, new, said, caplog):
    with pytest.raises(StartError, match=said) as raised:
        await open_store(f"{visitor}?".replace(old, new), PATIENT)
    assert "s3cret" not in "".join(traceback.format_exception(raised.value, limit=0)) + caplog.text


async def test_a_port_that_is_not_postgresql_stops_the_start(tmp_path):
    with Valkey(tmp_path) as valkey, pytest.raises(StartError, match=r"not PostgreSQL.*unknown command"):
        await open_store(f"postgresql://127.0.0.1:{valkey.port}/turnstile", 1)


async def test_the_servers_certificate_is_checked(postgres, url, tmp_path):
    for name in ("own", "other"):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.crt"]
        run(unprivileged("openssl", "req", "-x509", "-subj", f"/CN={name}", *key, *files))
    postgres.configure(ssl_cert_file=f"{tmp_path}/own.crt", ssl_key_file=f"{tmp_path}/own.key", ssl="on")
    try:
        async with opened(f"{url}?sslmode=verify-ca&sslrootcert={tmp_path}/own.crt") as store:
            assert await store.write(put(b"1"))
        with pytest.raises(StartError, match="certificate verify failed"):
            await open_store(f"{url}?sslmode=verify-ca&sslrootcert={tmp_path}/other.crt", PATIENT)
    finally:
        postgres.configure(ssl="off")


async def test_any_name_can_be_read_and_written(store):
    name = "nul \0, half a pair \ud83d"
    await store.write([Change(name, put={name: b"1"}, ttl=HOUR)])
    assert await store.read_folder(name) == {name: b"1"}


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
async def test_expectations_hold_under_any_default_isolation(url, isolation):
    async with opened(f"{url}?default_transaction_isolation={isolation}") as store:
        for folder in "fgh":
            writes = [store.write(put(b"1", folder), {(folder, "a"): None}) for _ in range(6)]
            assert sum(await asyncio.gather(*writes)) == 1


async def test_renewing_a_folder_in_steady_use_waits_for_nobody(url, store):
    await store.write([*put(b"1", "fresh", HOUR), *put(b"1", "nearly due", HOUR * 0.994)])
    async with holding(url, "SELECT FROM turnstile_folders FOR UPDATE"):
        assert await store.write([*put(b"1"), Change("fresh", ttl=HOUR), Change("nearly due", ttl=HOUR)])


async def test_a_renewal_that_is_needed_is_made_though_its_folder_is_locked(postgres, url):
    async with opened(url) as store:
        await store.write(put(b"1"))
        async with holding(url, "SELECT FROM turnstile_folders FOR UPDATE"):
            renewal = asyncio.create_task(store.write([Change("f", ttl=9 * HOUR)]))
            await asyncio.to_thread(
                eventually, lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted")
            )
        await renewal
        assert [page["f"] > 8 * HOUR async for page in store.scan()] == [True]


async def test_a_cancelled_write_leaves_no_lock(postgres, url):
    async with opened(url) as store:
        await store.write(put(b"1"))
        async with holding(url, "SELECT FROM turnstile_folders FOR UPDATE"):
            write = asyncio.create_task(store.write(put(b"2")))
            await asyncio.to_thread(
                eventually, lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted")
            )
            write.cancel()
            await asyncio.wait([write])
            assert await store.read([PLACE]) == [b"1"]
        assert await store.write(put(b"3"))
        assert await store.read([PLACE]) == [b"3"]


async def test_replicas_sweep_out_what_has_expired(postgres, url):
    async with opened(url) as one, opened(url) as other:
        await one.write([*put(b"1"), *(put(b"1", f"expired {number}", ttl=0)[0] for number in range(300))])
        await asyncio.gather(one.sweep(), other.sweep())
    tables = ("turnstile_folders", "turnstile_entries")
    assert postgres.sql(*(f"SELECT count(*) FROM {table}" for table in tables), url=url).split() == ["1", "1"]


async def test_a_server_that_allows_few_connections_is_only_slower(postgres, url):
    async with opened(new_owner(postgres, url, "CONNECTION LIMIT 3")) as store:
        assert all(await asyncio.gather(*(store.write(put(b"1", f"f{number}")) for number in range(100))))


async def test_tables_that_were_dropped_are_made_again(postgres, url, store):
    await store.write(put(b"1"))
    postgres.sql("DROP SCHEMA public CASCADE", "CREATE SCHEMA public", url=url)
    assert await store.write(put(b"2"), {PLACE: None})


async def test_the_server_may_be_down_at_the_start_and_may_be_killed(tmp_path):
    port = free_port()
    async with opened(f"postgresql://postgres@127.0.0.1:{port}/postgres") as store:
        with pytest.raises(Unavailable) as raised:
            await store.write(put(b"1"))
        assert not isinstance(raised.value, Unsettled)
        with Postgres(tmp_path, port) as first:
            assert await store.write(put(b"1"))
            first.kill()
        with Postgres(tmp_path, port):
            assert await store.read([PLACE]) == [b"1"]
            assert await store.write(put(b"2"))


async def test_a_frozen_server_fails_calls_until_it_thaws(postgres, url):
    async with opened(url, IMPATIENT) as store:
        await retried(store.write, put(b"1"))
        postgres.signal(signal.SIGSTOP)
        try:
            with pytest.raises(Unsettled):
                await store.write(put(b"2"))
            failures = await asyncio.gather(*(store.read([PLACE]) for _ in range(50)), return_exceptions=True)
            assert {type(failure) for failure in failures} == {Unavailable}
            await (await open_store(url, IMPATIENT)).close()
        finally:
            postgres.signal(signal.SIGCONT)
        assert await retried(store.write, put(b"3"))


async def test_commits_that_wait_for_a_standby_do_not_take_every_connection(postgres, url):
    async with opened(url, IMPATIENT) as store:
        await retried(store.write, put(b"before"))
        postgres.configure(synchronous_standby_names="absent")
        try:
            await asyncio.sleep(0.5)
            for number in range(12):
                with pytest.raises(Unavailable):
                    await store.write(put(b"1", f"folder {number}"))
            assert postgres.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'") == "1"
            assert await retried(store.read, [PLACE]) == [b"before"]
        finally:
            postgres.configure(synchronous_standby_names="")
        assert await retried(store.write, put(b"after"))


class Address:
    """One address in front of several servers. A connection stays with the server that it first reached."""

    def __init__(self, port):
        self.leads_to, self.silent = port, set()
        self._relays = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._relays.add(asyncio.current_task())
        port = self.leads_to
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(self._relay(reader, far_writer, port), self._relay(far_reader, writer, port))

    async def _relay(self, reader, writer, port):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                if port not in self.silent:
                    writer.write(data)


async def test_every_kind_of_failover_is_followed(tmp_path):
    """One test, because a pair of servers is slow to make and can fail over only once."""
    async with AsyncExitStack() as stack:
        old = stack.enter_context(Postgres(tmp_path / "old"))
        new = stack.enter_context(old.standby(tmp_path / "new"))
        fenced, vanished = [await stack.enter_async_context(Address(old.port)) for _ in range(2)]
        both = "postgresql://postgres@127.0.0.1:{},127.0.0.1:{}/postgres"
        writer, reader, old_first, new_first, disconnected, silent_first = [
            await stack.enter_async_context(opened(url, timeout))
            for url, timeout in [
                (fenced.url, PATIENT),
                (fenced.url, PATIENT),
                (both.format(old.port, new.port), PATIENT),
                (both.format(new.port, old.port), PATIENT),
                (vanished.url, IMPATIENT),
                (both.format(vanished.port, new.port), IMPATIENT),
            ]
        ]
        for store in (writer, reader, old_first, new_first, disconnected, silent_first):
            assert await retried(store.write, put(b"before"))

        old.configure(default_transaction_read_only="on")
        new.promote()
        fenced.leads_to = new.port
        vanished.silent.add(old.port)
        assert await writer.write(put(b"after"), {PLACE: b"before"})
        for store in (reader, old_first, new_first):
            assert await store.read([PLACE]) == [b"after"]
        assert await retried(silent_first.read, [PLACE]) == [b"after"]
        vanished.leads_to = new.port
        assert await retried(disconnected.read, [PLACE]) == [b"after"]


async def test_a_pooler_may_give_each_call_another_session(postgres, url, tmp_path):
    port = free_port()
    (tmp_path / "users").write_text('"postgres" ""')
    (tmp_path / "pgbouncer.ini").write_text(
        f"[databases]\npooled = host=127.0.0.1 port={postgres.port} dbname={url.rpartition('/')[2]}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = {tmp_path}/users\npool_mode = transaction\ndefault_pool_size = 3\n"
    )
    command = unprivileged("pgbouncer", tmp_path / "pgbouncer.ini")
    libraries = Path(program("postgres")).parents[1] / "lib"  # Where .ci/programs puts those that it needs.
    with Process(command, tmp_path / "pgbouncer.log", {"LD_LIBRARY_PATH": str(libraries)}):
        eventually(lambda: listening(port))
        async with opened(f"postgresql://postgres@127.0.0.1:{port}/pooled") as store:
            folders = [f"f{number % 20}" for number in range(100)]
            made = await asyncio.gather(*(store.write(put(b"1", f), {(f, "a"): None}) for f in folders))
            assert sum(made) == 20
            assert await asyncio.gather(*map(store.read_folder, folders)) == [{"a": b"1"}] * 100
        with pytest.raises(StartError, match="no such database"):
            await open_store(f"postgresql://postgres@127.0.0.1:{port}/absent", PATIENT)


@pytest.fixture
def cramped(tmp_path):
    """A server whose new tables go to a disk of 8 MB, half of which the table `ballast` takes up."""
    (disk := tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=8m,uid=65534 tmpfs "$0" && exec "$@"'
    launcher = [program("unshare"), "--mount", "sh", "-c", mount, disk]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("mounting is not allowed here")
    with Postgres(tmp_path, launcher=launcher) as server:
        server.sql(
            f"CREATE TABLESPACE small LOCATION '{disk}'",
            "ALTER DATABASE postgres SET default_tablespace = small",
            "CREATE TABLE ballast TABLESPACE small AS SELECT repeat('x', 1000) FROM generate_series(1, 3500)",
        )
        yield server


async def test_a_full_disk_refuses_new_data_and_nothing_else_until_it_has_room(cramped):
    async with opened(cramped.url) as store:
        await store.write([*put(b"1"), *put(b"1", "doomed")])
        with pytest.raises(StoreFull):
            await store.write([*put(b"2"), *put(os.urandom(6_000_000), "large")])
        with pytest.raises(StoreFull):
            await store.write(put(b"small", "new"))
        assert await store.read([PLACE]) == [b"1"]
        assert await store.write([Change("doomed", clear=True), Change("absent", clear=True)])
        assert await store.write([Change("f", put={"a": b"finished"}, essential=True)])
        cramped.sql("DROP TABLE ballast")
        assert await store.write(put(b"small", "new"))
