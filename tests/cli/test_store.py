"""`turnstile store`, on real stores that the server's own classes have filled."""

import asyncio
import gzip
import hashlib
import json
import os
import pty
import sqlite3
import stat
import subprocess
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count, permutations
from pathlib import Path

import pytest
from redis import Redis

from tests.support.apis import post, user
from tests.support.postgres import Postgres
from tests.support.processes import Valkey
from tests.support.prompts import END, SAMPLED, next_turn
from tests.support.script import say, spelled
from tests.support.server import BIN, OTHER_KEY
from turnstile.cli.store.connection import StoreConnection
from turnstile.errors import NotFound, Unavailable
from turnstile.history.notes import Note, Sample
from turnstile.sessions.items import from_messages, to_messages
from turnstile.sessions.sealing import Keys
from turnstile.sessions.session import Session, Storage
from turnstile.sessions.sessions import Sessions
from turnstile.sessions.stores import Change, open_store, sqlite
from turnstile.sessions.stores import valkey as valkey_store
from turnstile.sessions.stores.sqlite import SqliteStore
from turnstile.sessions.trajectories.rollouts import rollouts_of
from turnstile.sessions.trajectories.tree import Output, Sampling, TurnOutcome
from turnstile.settings import Settings
from turnstile.stops.reply import Prefix

KINDS = ["sqlite", "valkey", "postgresql"]
EVERY_STORE = pytest.mark.parametrize("kind", KINDS)
FIRST_RELEASE = Path(__file__).parents[1] / "unit" / "sessions" / "format_1.sql"
DAY = 86400

ALICE = hashlib.sha256(b"key alice-key").hexdigest()
BOB = hashlib.sha256(b"header bob").hexdigest()


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def new_store(request, tmp_path):
    """Gives the URL of an empty store of some kind."""
    numbers = iter(range(16))

    def make(kind="sqlite"):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/store-{next(numbers)}.db"
        if kind == "postgresql":
            return request.getfixturevalue("postgres").database()
        url = f"redis://127.0.0.1:{request.getfixturevalue('valkey').port}/{next(numbers)}"
        with Redis.from_url(url) as client:
            client.flushdb()
        return url

    return make


@pytest.fixture
def command(turnstile):
    """Runs a command that has to succeed."""

    def run(*words, **options):
        ran = turnstile("store", *words, **options)
        assert ran.status == 0, ran.err
        return ran

    return run


@pytest.fixture
def backup(command, new_store, tmp_path):
    on(url := new_store(), fill, ALICE)
    command("export", tmp_path / "backup.jsonl", "--store", url)
    return tmp_path / "backup.jsonl"


def on(url, work, *arguments):
    """Does some work as a server that has just started would."""

    async def run():
        store = await open_store(url, timeout=60)
        try:
            return await work(Sessions(store, Settings()), *arguments)
        finally:
            await store.close()

    return asyncio.run(run())


def write(url, *changes):
    on(url, lambda sessions: sessions.store.write(changes))


async def scan(sessions):
    found = {name: ttl async for page in sessions.store.scan() for name, ttl in page.items()}
    return {name: ttl for name, ttl in found.items() if name not in ("census", "probe")}


def lifetimes(url):
    return on(url, scan)


def dump(url):
    """All the data in a store, without what servers keep there for their own caches."""

    async def read(sessions):
        folders = {name: await sessions.store.read_folder(name) for name in await scan(sessions)}
        return {name: {k: v for k, v in values.items() if k != "edition"} for name, values in folders.items()}

    return on(url, read)


def note(length):
    return Note("STOP", Sample("fingerprint", Prefix(length - 1, "S"), Prefix(length), None))


async def take_turn(sessions, owner, storage, text, response_id=None, claim=None):
    """Its ids spell its text and follow no earlier ones, so a chain keeps them with its family."""
    session = Session(sessions, owner, storage, claim)
    await session.open()
    session.take(from_messages([user(text)]), "messages", continues=False)
    reply = from_messages([{"role": "assistant", "content": "Noted."}])
    response = response_id and {"id": response_id, "status": "completed"}
    await session.commit(reply, (f"{owner} {text}", note(len(text)), list(text.encode())), response)
    await session.close()


async def opened(sessions, owner, storage):
    session = Session(sessions, owner, replace(storage, read_only=True))
    await session.open()
    return session


async def asked(sessions, owner, storage):
    history = (await opened(sessions, owner, storage)).history
    return [message["content"] for message in to_messages(history) if message["role"] == "user"]


async def sampled(sessions, owner, storage, text):
    """What the ids of that turn spell."""
    return bytes(
        await (await opened(sessions, owner, storage)).notebook.ids(f"{owner} {text}") or b""
    ).decode()


async def listed(sessions, owner):
    return [head.id for head in await sessions.conversations.page(owner, None, 1000, newest_first=False)]


async def fill(sessions, owner):
    """One conversation, which it returns, a chain of three responses, a repeat, and a resent turn's note."""
    conversation = (await sessions.conversations.create(owner, {"topic": "owls"}, [])).id
    claim = await sessions.repeats.claim(owner, "once", hashlib.sha256(b"request").digest())
    await take_turn(sessions, owner, Storage(conversation), f"Naïve secret of {owner}", claim=claim)
    await claim.lease.give_up()
    for previous, text in ((None, "one"), ("resp_one", "two"), ("resp_two", "three")):
        await take_turn(sessions, owner, Storage(None, previous, True), text, f"resp_{text}")
    await sessions.notebook(owner=owner).write(f"resent by {owner}", note(2), [5, 70000])
    return conversation


def load_first_release(url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        db.executescript(FIRST_RELEASE.read_text())


def counts(command, url, *words):
    found = json.loads(command("stats", "--store", url, "--json", *words).out)["counts"]
    return found["conversations"], found["responses"]


def in_a_shell(script, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TURNSTILE_")}
    environment["PATH"] = f"{BIN}:{environment['PATH']}"
    return subprocess.run(["bash", "-o", "pipefail", "-c", script], env=environment, text=True, **options)


async def record(sessions, owner, trajectory_id=None):
    """Adds a turn to a trajectory, by default a new one, and returns its id."""
    trajectory_id = trajectory_id or (await sessions.trajectories.create(owner)).head.id
    trajectory = await sessions.trajectories.open(owner, trajectory_id)
    sampling = Sampling(TurnOutcome("reply", 0, "stop", None, None), [5, 70000], Output.of([7], [-0.5]))
    await trajectory.add(sampling, await trajectory.begin())
    return trajectory_id


async def recorded(sessions, owner, trajectory_id):
    tree = (await sessions.trajectories.read(owner, trajectory_id)).tree
    return [list(rollout.token_ids) for rollout in rollouts_of(tree)]


# Moving data


@EVERY_STORE
def test_a_trajectory_is_counted_restored_copied_and_erased_with_its_owner(
    command, new_store, tmp_path, kind
):
    source, restored, copied, file = new_store(kind), new_store(kind), new_store(), tmp_path / "backup.jsonl"
    alices, bobs = on(source, record, ALICE), on(source, record, BOB)
    assert json.loads(command("stats", "--store", source, "--json").out)["counts"]["trajectories"] == 2
    assert "2 trajectories" in command("export", file, "--store", source).err
    command("import", file, "--store", restored)
    assert dump(restored) == dump(source)

    on(restored, record, ALICE, alices)
    assert "1 trajectory and 0 other records that it has in another" in command("copy", source, restored).err
    assert on(restored, recorded, ALICE, alices) == [[5, 70000, 7]] * 2

    command("copy", source, copied, "--owner", "bob")
    command("erase", "--store", source, "--owner", "alice-key", "--yes")
    assert dump(copied) == dump(source)
    assert on(copied, recorded, BOB, bobs) == [[5, 70000, 7]]
    with pytest.raises(NotFound):
        on(source, recorded, ALICE, alices)


@pytest.mark.parametrize(("first", "second"), list(permutations(KINDS, 2)))
def test_a_copy_is_exact_and_a_server_goes_on_from_it(command, new_store, first, second):
    source, destination = new_store(first), new_store(second)
    conversation = on(source, fill, ALICE)
    on(source, fill, BOB)
    on(source, delete_response, None)
    write(source, Change("future:kind", put={"a": b"1"}, ttl=DAY))

    assert "Added 2 conversations, 5 responses" in command("copy", source, destination).err
    assert dump(destination) == dump(source)
    assert lifetimes(destination) == pytest.approx(lifetimes(source), abs=600)

    async def go_on(sessions):
        assert await listed(sessions, ALICE) == [conversation]
        assert await asked(sessions, ALICE, Storage(None, "resp_three")) == ["one", "three"]
        assert await sampled(sessions, BOB, Storage(None, "resp_three"), "three") == "three"
        await add_turn(sessions, conversation)
        assert await asked(sessions, ALICE, Storage(conversation)) == [f"Naïve secret of {ALICE}", "More"]

    on(destination, go_on)


@EVERY_STORE
def test_a_restored_backup_is_exact_whatever_the_bytes(command, new_store, tmp_path, kind):
    source, destination, file = new_store(kind), new_store(kind), tmp_path / "backup.jsonl"
    on(source, fill, ALICE)
    odd = {"all": bytes(range(256)), "empty": b"", "half a pair": b"\xed\xa0\xbd\\", "ids": b"\n"}
    write(source, Change("future:\u2028 é", put={**odd, "lines": "a\u2028b\r\n\ufeff".encode()}, ttl=DAY))

    command("export", file, "--store", source)
    command("import", file, "--store", destination)
    assert dump(destination) == dump(source)
    assert lifetimes(destination) == pytest.approx(lifetimes(source), abs=600)


def test_an_export_is_private_and_readable(backup):
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    header, *folders, end = map(json.loads, backup.read_bytes().splitlines())
    assert (header["format"], end["folders"]) == (1, len(folders))
    assert "Naïve secret" in backup.read_text()
    json.dumps(folders, ensure_ascii=False).encode()  # Strict parsers refuse half a surrogate pair.


def test_an_export_can_be_piped_into_an_import(new_store):
    on(source := new_store(), fill, ALICE)
    script = (
        f"turnstile store export - --store {source} | turnstile store import - --store {(to := new_store())}"
    )
    ran = in_a_shell(script, capture_output=True)
    assert (ran.returncode, ran.stdout, len(ran.stderr.splitlines())) == (0, "", 2)
    assert dump(to) == dump(source)


def test_a_terminal_gets_a_bar_that_stays_out_of_the_export(command, new_store, tmp_path):
    on(source := new_store(), fill, ALICE)
    screen, terminal = pty.openpty()
    in_a_shell(f"TERM=xterm turnstile store export - --store {source} > {tmp_path}/out", stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as output:
        while piece := output.read(4096):
            shown += piece
    assert b"Exporting" in shown
    command("import", tmp_path / "out", "--store", new_store())


@EVERY_STORE
def test_what_the_first_release_stored_is_restored_listed_and_erased(command, new_store, tmp_path, kind):
    load_first_release(source := new_store())
    destination = new_store(kind)
    assert on(destination, listed, "owner") == []  # A server's census now says that there are none.
    command("export", tmp_path / "backup.jsonl", "--store", source)
    command("import", tmp_path / "backup.jsonl", "--store", destination)
    assert dump(destination) == dump(source)
    assert on(destination, lambda sessions: sessions.store.read_folder("census")) == {}
    assert on(destination, listed, "owner") == ["conv_sample"]
    for storage in (Storage("conv_sample"), Storage(None, "resp_2")):
        assert (
            on(destination, opened, "owner", storage).history == on(source, opened, "owner", storage).history
        )

    erase = ["erase", "--store", destination, "--yes", "--owner"]
    assert "1 note from the first release" in command(*erase, "other").err
    assert counts(command, destination) == (1, 2)
    command(*erase, "owner")
    assert dump(destination) == {}


def test_of_the_first_releases_data_only_loose_notes_have_no_owner(command, new_store):
    load_first_release(source := new_store())
    command("copy", source, narrowed := new_store(), "--owner", "owner")
    left_behind = {name.partition("_")[0] for name in dump(source).keys() - dump(narrowed)}
    assert left_behind == {"note:turn", "reply:resent"}
    assert counts(command, source, "--owner", "owner") == (1, 2)
    assert counts(command, source, "--owner", "other") == (0, 0)


def test_what_only_running_servers_need_stays_behind(command, new_store):
    transient = ["lease:conversation:1", "cancels", "cancel_1", "probe", "room", "census"]
    write(source := new_store(), *(Change(name, put={"a": b"1"}, ttl=DAY) for name in transient))
    assert "0 responses and 0 other records" in command("copy", source, new_store()).err


@EVERY_STORE
def test_an_export_taken_while_a_server_writes_is_consistent(command, new_store, tmp_path, monkeypatch, kind):
    source, restored, steps = new_store(kind), new_store(), count()
    begun = on(source, fill, ALICE)
    scan = StoreConnection.scan

    async def serve(sessions, n):
        """A new owner's conversation, the next response of a chain, and the next turn of `begun`."""
        await sessions.conversations.create(f"owner {n}", {}, [])
        await take_turn(sessions, ALICE, Storage(None, f"a{n - 1}" if n else None, True), str(n), f"a{n}")
        await take_turn(sessions, ALICE, Storage(begun, store=True), str(n), f"b{n}")

    async def overtaken(self, prefix=""):
        async for page in scan(self, prefix):
            for _ in range(4):
                if (n := next(steps)) < 48:
                    await serve(Sessions(self._store, Settings()), n)
            yield page

    with monkeypatch.context() as patch:
        patch.setattr(StoreConnection, "scan", overtaken)
        for module in (sqlite, valkey_store):
            patch.setattr(module, "PAGE", 8)
        command("export", tmp_path / "backup.jsonl", "--store", source)
    command("import", tmp_path / "backup.jsonl", "--store", restored)

    async def check(sessions):
        responses = conversations = 0
        for n in range(48):
            conversations += len(await listed(sessions, f"owner {n}"))
            for response, skipped in ((f"a{n}", 0), (f"b{n}", 1)):
                with suppress(NotFound):
                    history = await asked(sessions, ALICE, Storage(None, response))
                    assert [int(text) for text in history[skipped:]][: n + 1] == list(range(n + 1))
                    responses += 1
        return conversations, responses

    conversations, responses = on(restored, check)
    assert counts(command, restored) == (conversations + 1, responses + 3)
    assert min(conversations, responses) >= 4


def test_many_folders_are_each_taken_once_though_the_scan_repeats_them(command, new_store, monkeypatch):
    source, destination = new_store(), new_store("valkey")
    write(source, *(Change(f"future:{n}", put={"a": b"%d" % n}, ttl=DAY) for n in range(1100)))
    scan = SqliteStore.scan

    async def twice(self, prefix=""):
        async for page in scan(self, prefix):
            yield page
            yield page

    monkeypatch.setattr(SqliteStore, "scan", twice)
    assert "1,100 other records" in command("copy", source, destination).err
    assert len(lifetimes(destination)) == 1100
    assert json.loads(command("stats", "--store", source, "--json").out)["counts"]["other"] == 1100


@pytest.mark.parametrize(
    ("words", "days_left"), [([], {"short": 1, "long": 30}), (["--keep-expiry"], {"long": 20})], ids=str
)
def test_the_clock_stands_still_in_a_backup_unless_asked(command, new_store, tmp_path, words, days_left):
    source, destination, file = new_store(), new_store(), tmp_path / "backup.jsonl"
    write(source, Change("short", put={"a": b"1"}, ttl=DAY), Change("long", put={"a": b"1"}, ttl=30 * DAY))
    command("export", file, "--store", source)
    header, *rest = file.read_text().splitlines()
    then = datetime.now(UTC) - timedelta(days=10)
    file.write_text("\n".join([json.dumps(json.loads(header) | {"exported_at": then.isoformat()}), *rest]))

    assert ("expired" in command("import", file, "--store", destination, *words).err) == bool(words)
    assert {name: round(ttl / DAY) for name, ttl in lifetimes(destination).items()} == days_left


# A destination that has data


@EVERY_STORE
def test_a_second_import_changes_nothing(command, new_store, backup, kind):
    command("import", backup, "--store", url := new_store(kind))
    before = dump(url)
    assert "Skipped 1 conversation, 3 responses" in command("import", backup, "--store", url).err
    assert dump(url) == before


async def add_turn(sessions, conversation, text="More"):
    await take_turn(sessions, ALICE, Storage(conversation), text)


async def delete_item(sessions, conversation):
    item = (await sessions.conversations.load(ALICE, conversation)).entries[1].items[0]
    await sessions.conversations.delete_item(ALICE, conversation, item["id"])


async def delete_response(sessions, conversation):
    await sessions.responses.delete(ALICE, "resp_two")


def histories(url, conversation):
    return [
        on(url, asked, ALICE, storage) for storage in (Storage(conversation), Storage(None, "resp_three"))
    ]


@pytest.mark.parametrize("change", [add_turn, delete_item, delete_response])
def test_what_has_moved_on_in_the_destination_is_never_rolled_back(command, new_store, change):
    conversation = on(source := new_store(), fill, ALICE)
    command("copy", source, destination := new_store("valkey"))
    on(destination, change, conversation)
    before = histories(destination, conversation)
    assert "in another version" in command("copy", source, destination).err
    assert histories(destination, conversation) == before != histories(source, conversation)


def test_a_conversation_that_is_kept_gets_no_responses_of_another_version(command, new_store):
    conversation = on(source := new_store(), fill, ALICE)
    command("copy", source, destination := new_store())
    on(source, take_turn, ALICE, Storage(conversation, store=True), "later", "resp_later")
    on(source, take_turn, ALICE, Storage(None, "resp_later", True), "aside", "resp_aside")
    before = dump(destination).keys()
    assert "Skipped 1 conversation, 2 responses" in command("copy", source, destination).err
    assert not [name for name in dump(destination).keys() - before if name.startswith("response")]


def test_a_copy_adds_the_key_for_encrypted_reasoning_to_the_destinations_own(command, new_store):
    async def keys_of(sessions):
        await (keys := Keys(())).read(sessions.store)
        return keys

    source, destination = new_store("sqlite"), new_store("sqlite")
    sealed = [on(url, keys_of).seal_for("owner").sealed("Plan.") for url in (source, destination)]
    command("copy", source, destination)
    assert [on(destination, keys_of).opened(each, "owner") for each in sealed] == ["Plan."] * 2


def test_restored_conversations_are_listed_beside_newer_ones(command, new_store):
    older = on(source := new_store(), fill, ALICE)
    newer = on(destination := new_store(), lambda sessions: sessions.conversations.create(ALICE, {}, []))
    command("copy", source, destination)
    assert on(destination, listed, ALICE) == [older, newer.id]


def test_a_running_server_sees_a_restored_response_in_its_chain(command, new_store, backup):
    command("import", backup, "--store", url := new_store())

    async def serve(sessions):
        await sessions.responses.delete(ALICE, "resp_one")
        assert await asked(sessions, ALICE, Storage(None, "resp_three")) == ["two", "three"]
        await asyncio.to_thread(command, "import", backup, "--store", url)
        assert await asked(sessions, ALICE, Storage(None, "resp_three")) == ["one", "two", "three"]

    on(url, serve)


def test_what_a_server_stores_during_a_copy_is_kept(command, new_store, monkeypatch):
    on(source := new_store(), take_turn, ALICE, Storage(store=True), "Old", "resp_1")
    write = StoreConnection.write

    async def overtaken(self, changes, expect):
        monkeypatch.setattr(StoreConnection, "write", write)
        await take_turn(Sessions(self._store, Settings()), ALICE, Storage(store=True), "New", "resp_1")
        return await write(self, changes, expect)

    monkeypatch.setattr(StoreConnection, "write", overtaken)
    command("copy", source, destination := new_store())
    assert on(destination, asked, ALICE, Storage(None, "resp_1")) == ["New"]


def test_a_server_forgets_an_erased_owner_and_goes_on_from_their_backup(command, new_store, server, tmp_path):
    own, client = f"sqlite:///{server.folder}/turnstile/store.db", server.openai(OTHER_KEY)
    as_other = {"Authorization": f"Bearer {OTHER_KEY}"}
    reply = spelled("Hello")  # The tokenizer would give other ids, so only a note has these.

    def turn(text, **fields):
        script = say(*reply, END)
        answer = post(
            server, "responses", script, headers=as_other, messages=[user(text)], history=SAMPLED, **fields
        )
        return answer, script

    def listing():
        return [one["id"] for one in server.http.get("/v1/conversations", headers=as_other).json()["data"]]

    spared = server.openai().conversations.create().id
    conversation = client.conversations.create().id
    _, in_conversation = turn("One", conversation=conversation)
    answer, in_chain = turn("Two", previous_response_id=turn("One")[0].json()["id"])
    histories = [
        ({"conversation": conversation}, in_conversation),
        ({"previous_response_id": answer.json()["id"]}, in_chain),
    ]
    before = listing()

    command("export", tmp_path / "backup.jsonl", "--store", own, "--owner", OTHER_KEY)
    command("erase", "--store", own, "--owner", OTHER_KEY, "--yes")
    assert listing() == []
    assert [turn("More", **fields)[0].status_code for fields, _ in histories] == [404, 404]
    assert server.http.get(f"/v1/conversations/{spared}").is_success

    command("import", tmp_path / "backup.jsonl", "--store", valkey := new_store("valkey"))
    command("copy", valkey, postgres := new_store("postgresql"))
    command("copy", postgres, own)
    assert listing() == before
    assert conversation in before
    for fields, last in histories:
        prompt = server.given(turn("More", **fields)[1])["prompt"]
        assert prompt == [*server.given(last)["prompt"], *reply, *next_turn("More")]


# Owners


@pytest.mark.parametrize(
    ("name", "owner"), [("alice-key", ALICE), ("alice-new", ALICE), (ALICE, ALICE), ("bob", BOB)]
)
def test_every_command_takes_the_same_data_for_an_owner(
    command, new_store, tmp_path, monkeypatch, name, owner
):
    monkeypatch.setenv("TURNSTILE_ROTATED_KEYS", '{"alice-new": "alice-key"}')
    source, copied, exported, imported = (new_store() for _ in range(4))
    on(source, fill, BOB if owner == ALICE else ALICE)
    others = dump(source)
    on(source, fill, owner)
    owned = {folder: values for folder, values in dump(source).items() if folder not in others}

    command("copy", source, copied, "--owner", name)
    command("export", tmp_path / "one", "--store", source, "--owner", name)
    command("import", tmp_path / "one", "--store", exported)
    command("export", tmp_path / "all", "--store", source)
    command("import", tmp_path / "all", "--store", imported, "--owner", name)
    assert dump(copied) == dump(exported) == dump(imported) == owned
    assert counts(command, source, "--owner", name) == (1, 3)


@EVERY_STORE
def test_stats_reads_the_servers_store_by_default(command, new_store, monkeypatch, kind):
    monkeypatch.setenv("TURNSTILE_STORE", url := new_store(kind))
    on(url, fill, ALICE)
    on(url, fill, BOB)
    on(url, delete_response, None)
    stats = json.loads(command("stats", "--json", "--sizes").out)
    assert (stats["counts"]["conversations"], stats["counts"]["responses"]) == (2, 5)
    stored = dump(url)
    assert sum(stats["counts"].values()) == len(stored)
    conversations = [values for name, values in stored.items() if name.startswith("conversation:")]
    assert stats["sizes"]["conversations"] == sum(len(v) for values in conversations for v in values.values())
    assert stats["size"] > 0
    assert ["responses", "5"] in [line.split() for line in command("stats").out.splitlines()]


# Erasing


@EVERY_STORE
def test_erase_takes_all_of_one_owner_and_nothing_else(command, new_store, kind):
    on(url := new_store(kind), fill, BOB)
    bobs = dump(url)
    conversation = on(url, fill, ALICE)
    kinds = {"conversation", "family", "listing", "note", "repeat", "reply", "response"}
    assert {name.partition(":")[0] for name in dump(url).keys() - bobs} == kinds
    on(url, delete_response, None)
    assert (
        "1 conversation, 2 responses" in command("erase", "--store", url, "--owner", "alice-key", "--yes").err
    )
    assert dump(url) == bobs
    assert "Nothing is stored for this owner" in command("erase", "--store", url, "--owner", "alice-key").err
    with pytest.raises(NotFound):
        on(url, asked, ALICE, Storage(conversation))
    command("erase", "--store", url, "--all", "--yes")
    assert dump(url) == {}


def test_erase_takes_what_was_stored_while_it_waited_for_the_answer(command, new_store, monkeypatch):
    on(url := new_store(), fill, ALICE)
    late = ALICE, Storage(store=True), "Late", "resp_late"
    monkeypatch.setattr("typer.confirm", lambda *question, **options: on(url, take_turn, *late))
    assert "Erased 1 conversation, 4 responses" in command("erase", "--store", url, "--owner", ALICE).err
    assert dump(url) == {}


def test_erase_leaves_no_expired_rows_in_postgresql(command, new_store, postgres):
    write(url := new_store("postgresql"), Change("note:1", put={"owner": ALICE.encode()}, ttl=DAY))
    postgres.sql("UPDATE turnstile_folders SET expires = now()", url=url)
    command("erase", "--store", url, "--owner", ALICE, "--yes")
    assert postgres.sql("SELECT count(*) FROM turnstile_entries", url=url) == "0"


@pytest.mark.parametrize(("answer", "erased"), [("y\n", True), ("n\n", False), ("\n", False), ("", False)])
def test_erase_says_what_it_found_and_asks(turnstile, new_store, answer, erased):
    on(url := new_store(), fill, ALICE)
    ran = turnstile("store", "erase", "--store", url, "--all", stdin=answer)
    assert ran.err.startswith("Found 1 conversation, 3 responses")
    assert (ran.status == 0) == (dump(url) == {}) == erased


def test_erase_leaves_no_trace_in_sqlites_files_while_a_server_has_them_open(command, new_store, tmp_path):
    on(url := new_store(), fill, BOB)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as server:
        server.execute("SELECT * FROM folders").fetchall()
        on(url, fill, ALICE)
        command("erase", "--store", url, "--owner", "alice-key", "--yes")
        left = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert BOB.encode() in left
    assert ALICE.encode() not in left


@pytest.mark.parametrize("writes", [1, 3, 5])
def test_an_interrupted_erase_can_be_finished(turnstile, command, new_store, monkeypatch, writes):
    on(url := new_store(), fill, ALICE)
    erase, allowed = ["erase", "--store", url, "--owner", "alice-key", "--yes"], iter(range(writes))
    real = SqliteStore.write

    async def failing(self, changes, expect=None):
        for change in changes:
            if next(allowed, None) is None:
                raise Unavailable("Gone.")
            await real(self, [change])

    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "write", failing)
        assert turnstile("store", *erase).status == 1
    command(*erase)
    assert dump(url) == {}


def test_a_full_store_refuses_an_import_but_can_be_exported_and_erased(turnstile, command, backup, tmp_path):
    with Valkey(tmp_path) as full, Redis(host="127.0.0.1", port=full.port) as client:
        on(full.url, fill, BOB)
        client.config_set("maxmemory", 1)
        assert f"{full.url} is full" in turnstile("store", "import", backup, "--store", full.url).complaint
        command("export", tmp_path / "rescued", "--store", full.url)
        command("erase", "--store", full.url, "--owner", "bob", "--yes")
        assert dump(full.url) == {}


# Mistakes


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["erase"], "--owner or --all"),
        (["erase", "--all", "--owner", "bob"], "--owner or --all"),
        (["erase", "--owner", "", "--yes"], "empty"),
        (["erase", "--all", "--store", "", "--yes"], "empty"),
        (["export", "-", "--owner", " "], "empty"),
        (["stats", "--store", "none"], "nothing is stored"),
        (["stats", "--store", "store.db"], "sqlite:///PATH"),
        (["stats", "valkey://:secret@127.0.0.1:1"], "extra argument"),
        (["import", "valkey://:secret@127.0.0.1:1"], "No such file"),
        (["export", "valkey://:secret@127.0.0.1:1"], "--store"),
        (["import", "missing.jsonl"], "No such file"),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(turnstile, new_store, monkeypatch, words, named):
    monkeypatch.setenv("TURNSTILE_STORE", new_store())
    complaint = turnstile("store", *words).complaint
    assert named in complaint
    assert "secret" not in complaint


@pytest.mark.parametrize("words", ["stats --store {}", "export {}.out --store {}", "erase --all --store {}"])
def test_a_mistyped_path_is_not_made_into_a_store(turnstile, tmp_path, words):
    words = words.replace("{}.", f"{tmp_path}/a.").format(f"sqlite:///{tmp_path}/typo/store.db")
    assert "There is no store at" in turnstile("store", *words.split()).complaint
    assert not list(tmp_path.iterdir())


def test_another_database_is_not_made_into_a_store(turnstile, new_store, postgres, tmp_path):
    url = new_store("postgresql")
    assert "not a Turnstile store" in turnstile("store", "export", tmp_path / "out", "--store", url).complaint
    assert postgres.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", url=url) == "0"


def test_another_file_is_not_made_into_a_store(turnstile, backup, tmp_path):
    with closing(sqlite3.connect(other := tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE accounts (name)")
    for file, named in ((other, "not a Turnstile store"), (backup, "not a database")):
        before = file.read_bytes()
        assert named in turnstile("store", "import", backup, "--store", f"sqlite:///{file}").complaint
        assert file.read_bytes() == before


@pytest.mark.parametrize("scheme", ["valkey", "postgresql"])
def test_a_store_that_is_down_is_named_once_without_its_password(new_store, deaf_url, scheme):
    on(source := new_store(), fill, ALICE)
    address = deaf_url.removeprefix("http://")
    ran = in_a_shell(f"turnstile store copy {source} {scheme}://u:secret@{address}/0", capture_output=True)
    (line,) = ran.stderr.splitlines()
    assert line.startswith(f"turnstile: The store at {scheme}://{address}/0 is unavailable: ")
    assert (ran.returncode, "secret" in line) == (1, False)


def test_a_store_is_not_exported_onto_itself(turnstile, new_store):
    on(url := new_store(), fill, ALICE)
    path = url.removeprefix("sqlite:///")
    assert "the store itself" in turnstile("store", "export", path, "--store", url, "--force").complaint


def test_an_earlier_backup_gives_way_only_to_a_whole_one(turnstile, new_store, backup, monkeypatch):
    on(url := new_store(), fill, BOB)
    export, before = ["store", "export", backup, "--store", url], backup.read_bytes()

    async def down(self, folder):
        raise Unavailable("Gone.")

    assert "--force" in turnstile(*export).complaint
    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "read_folder", down)
        assert "unavailable" in turnstile(*export, "--force").complaint
    assert [file.read_bytes() for file in backup.parent.glob("backup*")] == [before]
    assert turnstile(*export, "--force").status == 0
    assert BOB in backup.read_text()


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda lines: [], "not a Turnstile export"),
        (lambda lines: lines[1:], "not a Turnstile export"),
        (lambda lines: [gzip.compress(b"".join(lines))], "not a Turnstile export"),
        (lambda lines: [lines[0].replace(b'"format": 1', b'"format": 2'), *lines[1:]], "has format 2"),
        (lambda lines: lines[:1], "truncated after line 1"),
        (lambda lines: lines[:3], "truncated after line 3"),
        (lambda lines: [*lines[:3], lines[3][:50]], "truncated in line 4"),
        (lambda lines: [*lines[:2], b"\0\0\n", *lines[3:]], "damaged at line 3"),
        (lambda lines: [line.replace(b"secret", b"secreT") for line in lines], "damaged at line 6"),
        (lambda lines: [*lines[:2], *lines[3:]], "has 10 records, but its end at line 12 says 11"),
        (lambda lines: lines * 2, "goes on after"),
    ],
)
def test_nothing_is_imported_from_a_spoilt_file(turnstile, new_store, backup, spoil, named):
    backup.write_bytes(b"".join(spoil(backup.read_bytes().splitlines(keepends=True))))
    assert named in turnstile("store", "import", backup, "--store", url := new_store()).complaint
    assert not Path(url.removeprefix("sqlite:///")).exists()


def test_an_import_from_a_pipe_that_broke_can_be_finished(command, new_store, backup):
    broken, whole = new_store(), new_store()
    ran = in_a_shell(f"head -3 {backup} | turnstile store import - --store {broken}", capture_output=True)
    assert (ran.returncode, ran.stderr) == (1, "turnstile: The file <stdin> is truncated after line 3.\n")
    for url in (broken, whole):
        command("import", backup, "--store", url)
    assert dump(broken) == dump(whole)


def test_an_export_survives_an_editor_on_windows(command, new_store, backup):
    backup.write_text(backup.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert "Added 1 conversation" in command("import", backup, "--store", new_store()).err
