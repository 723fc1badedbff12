"""What each store reports when the network, a server or the disk fails, and when only our process is slow."""

import asyncio
import math
import random
import subprocess
import time
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache

import pytest

from tests.support.processes import free_port, program
from tests.support.proxy import FOREVER, Proxy
from tests.support.rigs import RIGS, ValkeyNode
from turnstile.errors import StartError, StoreFull, Unavailable, Unsettled
from turnstile.sessions.leases import Lease
from turnstile.sessions.room import try_store
from turnstile.sessions.stores import Change, open_store
from turnstile.sessions.stores.base import Usage
from turnstile.sessions.writes import Write, settle

pytestmark = pytest.mark.anyio

HOUR = 3600
SHORT = 0.5
"""A timeout that a test can wait out."""

MARK = b"the value that is watched for"
PLACE = ("folder", "name")


def on(*kinds):
    return pytest.mark.parametrize("rig", kinds, indirect=True)


on_the_network = on(*(kind for kind in RIGS if kind != "sqlite"))


@pytest.fixture(scope="module")
def rig_of(tmp_path_factory):
    with ExitStack() as running:
        yield cache(lambda kind: running.enter_context(RIGS[kind](tmp_path_factory.mktemp(kind))))


@pytest.fixture(params=RIGS)
def rig(request, rig_of):
    yield (shared := rig_of(request.param))
    if shared.proxy:
        shared.proxy.heal()


@asynccontextmanager
async def opened(url, timeout=SHORT):  # noqa: ASYNC109
    """A store that has already connected and written, so that a fault hits the call and not the handshake."""
    store = await open_store(url, timeout)
    try:
        await at_last(lambda: store.write([put(b"before")]))
        yield store
    finally:
        await store.close()


def put(value, folder=PLACE[0], ttl=HOUR, **how):
    return Change(folder, put={PLACE[1]: value}, ttl=ttl, **how)


async def at_last(call):
    """Repeats the call until its result is true, and returns that."""
    async with asyncio.timeout(60):
        while True:
            with suppress(Unavailable):
                if result := await call():
                    return result
            await asyncio.sleep(0.02)


async def error_of(call):
    with pytest.raises(Unavailable) as caught:
        await call
    return caught.type


@on_the_network
@pytest.mark.parametrize(
    "how",
    [{"answer_delay": FOREVER}, {"drops_answer": True}, {"request_delay": FOREVER}],
    ids=["late answer", "dropped answer", "late request"],
)
async def test_a_write_that_was_sent_and_not_answered_is_unsettled_and_is_not_sent_again(rig, how):
    async with opened(rig.url) as store:
        fault = rig.proxy.inject(on=MARK, times=math.inf, **how)
        assert (await error_of(store.write([put(MARK)])), fault.hits) == (Unsettled, 1)
        rig.proxy.heal()

        async def landed():
            return await store.read([PLACE]) == [MARK]

        await at_last(landed)


@on_the_network
async def test_a_write_that_arrives_after_its_repeat_does_not_bring_back_what_was_deleted(rig):
    async def plan(outdated):
        return Write([put(MARK)], {PLACE: None}, {PLACE: MARK})

    async with opened(rig.url) as store:
        await at_last(lambda: store.write([Change(PLACE[0], clear=True)]))
        late = rig.proxy.inject(on=MARK, request_delay=FOREVER)
        await settle(store, plan, seconds=60)
        assert (late.hits, await store.read([PLACE])) == (1, [MARK])
        await at_last(lambda: store.write([Change(PLACE[0], clear=True)]))
        rig.proxy.heal()
        await asyncio.sleep(0.5)  # For the first one to arrive.
        assert await store.read([PLACE]) == [None]


@on_the_network
async def test_when_a_primary_vanishes_in_silence_only_one_call_waits_for_it(rig):
    port = rig.proxy.target
    with Proxy(port) as node, Proxy(node.port) as address:
        async with opened(rig.url.replace(str(rig.proxy.port), str(address.port)), timeout=1) as store:
            await asyncio.gather(*(store.read([PLACE]) for _ in range(20)), return_exceptions=True)
            node.inject(times=math.inf, request_delay=FOREVER)
            address.target = port
            assert await error_of(store.read([PLACE])) is Unavailable
            assert await asyncio.gather(*(store.read([PLACE]) for _ in range(8))) == [[b"before"]] * 8


@on_the_network
async def test_a_write_that_could_not_be_sent_is_refused_for_certain(rig):
    async with opened(rig.url) as store:
        with rig.down():
            assert await error_of(store.read([PLACE])) is Unavailable
            assert await error_of(store.write([put(MARK)])) is Unavailable
        assert await at_last(lambda: store.read([PLACE])) == [b"before"]


@on_the_network
async def test_of_writes_queued_for_a_silent_store_only_those_that_were_sent_are_unsettled(rig):
    folders = [f"refused:{number}" for number in range(200)]
    async with opened(rig.url) as store:
        rig.proxy.inject(times=math.inf, answer_delay=FOREVER)
        errors = await asyncio.gather(*(error_of(store.write([put(MARK, folder)])) for folder in folders))
        rig.proxy.heal()
        refused = [folder for folder, error in zip(folders, errors, strict=True) if error is Unavailable]
        assert 100 < len(refused) < 200
        assert not any(await at_last(lambda: store.read([(folder, PLACE[1]) for folder in refused])))


@on("valkey")
async def test_a_lease_that_is_gone_is_taken_back_unless_its_holders_own_write_gave_it_up(rig):
    async with opened(rig.url, timeout=10) as store:
        leaving, lapsing = leases = [Lease(store, subject, HOUR) for subject in ("leaving", "lapsing")]
        assert all([await lease.take() for lease in leases])
        await store.write([leaving.leaving()])  # Its holder has yet to learn that this has landed.

        async def taken_back():
            return await store.read([lapsing.place]) != [None]

        for _ in range(2):  # By the second time, the keeper has been through all the leases.
            await store.write([lapsing.release])
            await at_last(taken_back)
        assert await store.read([leaving.place]) == [None]
        for lease in leases:
            await lease.give_up()


@on_the_network
async def test_a_read_is_never_unsettled_and_is_repeated_if_its_answer_is_dropped(rig):
    async with opened(rig.url) as store:
        dropped = rig.proxy.inject(on=b"folder", drops_answer=True)
        assert (await store.read([PLACE]), dropped.hits) == ([b"before"], 1)
        rig.proxy.inject(on=b"folder", answer_delay=FOREVER)
        assert await error_of(store.read([PLACE])) is Unavailable
        rig.proxy.heal()


@on_the_network
async def test_connections_that_were_reset_while_idle_fail_nothing(rig):
    async with opened(rig.url, timeout=10) as store:
        await asyncio.gather(*(store.read([PLACE]) for _ in range(20)))
        assert rig.proxy.reset()
        await asyncio.sleep(0.1)  # For the client to see it.
        assert all(await asyncio.gather(*(store.write([put(MARK)]) for _ in range(20))))


async def test_an_event_loop_that_lags_by_more_than_the_timeout_fails_nothing(rig):
    async def lag():
        for _ in range(4):
            time.sleep(SHORT * 1.2)  # noqa: ASYNC251
            await asyncio.sleep(0)

    async with opened(rig.url) as store:
        calls = [call for _ in range(4) for call in (store.write([put(MARK)]), store.read([PLACE]))]
        assert all((await asyncio.gather(*calls, lag()))[:-1])


async def test_a_thousand_calls_may_queue_for_longer_than_the_timeout(rig):
    places = [(f"queued:{number}", PLACE[1]) for number in range(1000)]
    async with opened(rig.url, timeout=2) as store:
        if rig.proxy:
            rig.proxy.inject(times=math.inf, answer_delay=0.08)  # Over 32 connections, that makes 2.5 s.
        assert all(await asyncio.gather(*(store.write([put(MARK, folder)]) for folder, _ in places)))
        assert await store.read(places) == [MARK] * 1000


@on_the_network
@pytest.mark.parametrize("first", ["read", "write", "too early"])
async def test_after_a_failover_reads_and_writes_both_move_to_the_new_primary(rig, first):
    async with opened(rig.url, timeout=10) as store:
        await asyncio.gather(*(store.read([PLACE]) for _ in range(20)))
        with rig.failing_over():
            if first == "too early":
                await asyncio.gather(*(store.read([PLACE]) for _ in range(20)), return_exceptions=True)
        await asyncio.sleep(0.1)  # For the client to see which of its connections have closed.
        with rig.replica_stranded():
            async with opened(rig.url, timeout=10) as other:
                await other.write([put(b"after")])
            if first == "write":
                assert await store.write([put(b"after")], {PLACE: b"after"})
            assert await asyncio.gather(*(store.read([PLACE]) for _ in range(20))) == [[b"after"]] * 20
        assert all(await asyncio.gather(*(store.write([put(MARK)]) for _ in range(20))))


@pytest.mark.parametrize(
    ("arguments", "url", "message"),
    [
        (["--requirepass", "secret"], "valkey://:mistaken@{}", "invalid username-password pair"),
        (["--requirepass", "secret"], "valkey://{}", "(?i)authenticat"),
        (["--cluster-enabled", "yes", "--cluster-port", "{port}"], "valkey://{}", "(?i)cluster"),
        (["{file}", "--sentinel"], "valkey://{}", "unknown command"),
        ([], "valkey://{}/99", "DB index is out of range"),
        (["--user", "default", "on", "nopass", "~*", "+@all", "-@scripting"], "valkey://{}", "permissions"),
        (["--user", "default", "on", "nopass", "~*", "+@all", "-@write"], "valkey://{}", "permissions"),
        ([], "valkeys://{}", "TLS"),
        ([], "valkeys://{}?ssl_ca_certs=/no/such/file", "No such file"),
        ([], "valkey://:4821/mistaken@{}", "percent-encoded"),
        ([], "valkeys://{}?ssl_cert_reqs=CERT_NONE", "options cannot be read"),
    ],
    ids=[
        *(
            "wrong password",
            "no password",
            "cluster",
            "sentinel",
            "database number",
            "no scripts",
            "no writes",
        ),
        *("no TLS", "no CA", "slash in the password", "bad option"),
    ],
)
async def test_a_valkey_that_can_never_work_stops_the_start_in_its_own_words(
    tmp_path, arguments, url, message
):
    (file := tmp_path / "sentinel.conf").touch()
    with ValkeyNode(tmp_path, *(word.format(port=free_port(), file=file) for word in arguments)) as node:
        with pytest.raises(StartError, match=message) as caught:
            await try_store(url.format(f"127.0.0.1:{node.port}"))
        assert "mistaken" not in str(caught.value)


async def test_a_valkey_that_wants_tls_stops_a_start_without_it(tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    request = ["req", "-x509", "-subj", "/CN=store", "-newkey", "ed25519", "-nodes"]
    command = [program("openssl"), *request, "-keyout", key, "-out", certificate]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    tls = [
        "--tls-port",
        port,
        "--tls-key-file",
        key,
        "--tls-cert-file",
        certificate,
        "--tls-auth-clients",
        "no",
    ]
    with ValkeyNode(tmp_path, *tls):
        with pytest.raises(StartError, match="TLS"):
            await try_store(f"valkey://127.0.0.1:{port}")
        async with opened(f"valkeys://127.0.0.1:{port}?ssl_cert_reqs=none", timeout=10) as store:
            assert await store.read([PLACE]) == [b"before"]


async def test_a_valkey_user_needs_no_dangerous_command_and_its_url_may_ask_for_text(tmp_path):
    with ValkeyNode(tmp_path, "--user", "default", "on", "nopass", "~*", "+@all", "-@dangerous") as node:
        async with opened(f"valkey://127.0.0.1:{node.port}?decode_responses=True", timeout=10) as store:
            assert (await store.read([PLACE]), await store.usage()) == ([b"before"], Usage(0, None))


async def test_a_full_store_refuses_only_new_data_and_recovers(rig):
    large = random.Random(0).randbytes(2**18)
    async with opened(rig.url, timeout=10) as store:
        await store.write([put(large, f"large:{number}") for number in range(8)])
        with rig.full():
            assert await error_of(store.write([put(large, "new"), Change("folder", clear=True)])) is StoreFull
            assert await store.read([PLACE, ("new", PLACE[1])]) == [b"before", None]
            assert await store.read_folder("large:0") == {PLACE[1]: large}
            assert len([folder async for page in store.scan("large:") for folder in page]) == 8
            assert await store.write([put(MARK, essential=True)])
            assert await store.write([Change("large:0", ttl=2 * HOUR)])
            assert await store.write([Change("large:0", remove=[PLACE[1]]), Change("large:1", clear=True)])
            assert [await store.read_folder(f"large:{number}") for number in range(2)] == [{}, {}]
        assert await at_last(lambda: store.write([put(large, "new")]))
        assert await store.read([PLACE, ("new", PLACE[1])]) == [MARK, large]


async def test_a_server_can_start_on_a_full_store_to_read_and_delete(rig):
    async with opened(rig.url, timeout=10) as first:
        with rig.full():
            late = await open_store(rig.url, timeout=10)
            assert await late.read([PLACE]) == [b"before"]
            assert await late.write([Change("folder", clear=True)])
            assert await first.read([PLACE]) == [None]
            await late.close()


@on("sqlite")
async def test_a_backups_open_read_does_not_fail_sqlites_writers_during_a_sweep(rig):
    async with opened(rig.url, timeout=2) as sweeper, opened(rig.url, timeout=2) as other:
        await sweeper.write([put(MARK * 1000, f"expired:{number}", ttl=0.001) for number in range(200)])
        with rig.backed_up():
            sweep = asyncio.ensure_future(sweeper.sweep())
            while not sweep.done():
                assert all(await asyncio.gather(sweeper.write([put(MARK)]), other.write([put(MARK)])))
            await sweep
