"""What is stored: that a turn writes only itself, and that every released format still opens.

`format_1.sql` is a dump of what `fill` wrote when format 1 was made. It must never be edited.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from turnstile.history.messages import text_of
from turnstile.history.notes import Note, Sample
from turnstile.sessions.items import from_messages, to_messages
from turnstile.sessions.session import Session, Sessions, Storage
from turnstile.sessions.stores import Change, open_store
from turnstile.settings import Settings
from turnstile.stops.reply import Prefix

pytestmark = pytest.mark.anyio

SAMPLE = Path(__file__).parent / "format_1.sql"
CONVERSATION = "conv_sample"
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": '{"word": "owl"}'}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": "auto"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Naïve?"}, IMAGE], "name": "asker"},
    {"role": "assistant", "content": None, "reasoning": "Hmm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "a bird"},
    {"role": "assistant", "content": "An owl."},
]


def note(length):
    return Note("STOP", Sample("fingerprint", Prefix(length - 1, "S"), Prefix(length), None))


async def take_turn(sessions, storage, ask, reply, ids, response_id=None):
    session = Session(sessions, "owner", storage)
    await session.open()
    session.take(from_messages([ask]), "messages", continues=False)
    if session.history:
        await session.notebook.ids(f"key {len(ids) - 2}")
    response = response_id and {"id": response_id, "status": "completed"}
    await session.commit(from_messages([reply]), (f"key {len(ids)}", note(len(ids)), ids), response)
    await session.close()


async def fill(sessions):
    conversation = (await sessions.conversations.create("owner", {"topic": "owls"}, [])).id
    await take_turn(sessions, Storage(conversation), *MESSAGES[:2], [1, 2])
    await take_turn(sessions, Storage(conversation), *MESSAGES[2:], [1, 2, 3, 4])
    await take_turn(sessions, Storage(store=True), *MESSAGES[:2], [1, 2], "resp_1")
    await take_turn(sessions, Storage(None, "resp_1", True), *MESSAGES[2:], [1, 2, 3, 4], "resp_2")
    await sessions.notebook().write("resent", note(2), [5, 70000])
    return conversation


async def assert_whole(sessions, conversation):
    assert (await sessions.conversations.head("owner", conversation)).metadata == {"topic": "owls"}
    assert await sessions.responses.get("owner", "resp_2") == {"id": "resp_2", "status": "completed"}
    for storage in (Storage(conversation), Storage(previous_response_id="resp_2")):
        session = Session(sessions, "owner", storage)
        await session.open()
        assert to_messages(session.history) == MESSAGES
        assert await session.notebook.find(["key 4"]) == {"key 4": note(4)}
        assert await session.notebook.ids("key 4") == [1, 2, 3, 4]
        await session.close()
    notebook = sessions.notebook()
    assert (await notebook.find(["resent"]), await notebook.ids("resent")) == (
        {"resent": note(2)},
        [5, 70000],
    )


async def test_another_process_reads_back_all_that_was_stored(store):
    await assert_whole(Sessions(store, Settings()), await fill(Sessions(store, Settings())))


async def test_format_1_opens_whole(tmp_path, store):
    with closing(sqlite3.connect(tmp_path / "sample.db")) as db:
        db.executescript(SAMPLE.read_text())
        entries = db.execute("SELECT folder, name, value FROM entries").fetchall()
    # The file as it is, and its values in each kind of store.
    as_is = await open_store(f"sqlite:///{tmp_path}/sample.db")
    await store.write([Change(folder, put={name: value}, ttl=60) for folder, name, value in entries])
    for opened in (as_is, store):
        await assert_whole(Sessions(opened, Settings()), CONVERSATION)
    await as_is.close()


async def test_a_turn_writes_only_itself_and_reads_only_what_is_new(store, monkeypatch):
    sessions, moved = Sessions(store, Settings()), []
    conversation = (await sessions.conversations.create("owner", {}, [])).id
    read, write = store.read, store.write

    async def counted_read(places):
        values = await read(places)
        moved[-1] += sum(len(value or b"") for value in values)
        return values

    async def counted_write(changes, expect=None):
        moved[-1] += sum(len(value) for change in changes for value in change.put.values())
        return await write(changes, expect)

    monkeypatch.setattr(store, "read", counted_read)
    monkeypatch.setattr(store, "write", counted_write)
    for turn in range(1, 41):
        moved.append(0)
        await take_turn(sessions, Storage(conversation), *MESSAGES[2:], list(range(2 * turn)))
    assert moved[-1] < 1.05 * moved[5]


async def test_deleting_leaves_nothing_that_was_derived(store):
    sessions = Sessions(store, Settings())
    conversation = await sessions.conversations.load("owner", await fill(sessions))
    question = conversation.entries[1].items[0]
    await sessions.conversations.delete_item("owner", conversation.head.id, question["id"])
    left = await store.read_folder(conversation.folder)
    assert sorted(left) == ["head", "turn:0", "turn:1", "turn:2"]
    assert text_of(question).encode() not in b"".join(left.values())

    await sessions.conversations.delete("owner", conversation.head.id)
    assert await store.read_folder(conversation.folder) == {}
    await sessions.responses.delete("owner", "resp_1")
    assert await sessions.notebook().find(["key 2"]) == {}
