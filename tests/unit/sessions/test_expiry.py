"""Nothing expires before a history that needs it does."""

import sqlite3
import time
from contextlib import closing, suppress
from dataclasses import asdict, replace

import pytest

from tests.support.apis import assistant
from tests.unit.sessions.turns import OWNER, Turn, after, note_of, take
from turnstile.errors import NotFound, Refusal
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.entries import items_of
from turnstile.sessions.families import Link
from turnstile.sessions.holders import held
from turnstile.sessions.items import from_messages
from turnstile.sessions.references import resolved
from turnstile.sessions.repeats import Claim
from turnstile.sessions.session import Sessions, Storage
from turnstile.sessions.stores import Change
from turnstile.settings import Settings

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("url", ["sqlite"], indirect=True)]


@pytest.fixture
def sessions(store):
    return Sessions(store, Settings())


@pytest.fixture
def days_pass(store, monkeypatch):
    """Moves time forward, both for the store and for a process's cache."""
    passed, monotonic = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(passed))

    def advance(days):
        passed.append(days * 86400)
        with closing(sqlite3.connect(store.location)) as db, db:
            db.execute("UPDATE folders SET expires = expires - ?", passed[-1:])

    return advance


async def chain_of(sessions, count):
    turns = [await take(sessions, after(None), "0")]
    for number in range(1, count):
        turns.append(await take(sessions, after(turns[-1]), str(number)))
    return turns


@pytest.mark.parametrize("days", [0.7, 29])
async def test_a_chain_and_its_ids_live_as_long_as_its_newest(sessions, days_pass, days):
    turn = None
    for number in range(60):
        earlier, turn = (
            turn,
            await take(sessions, after(turn), str(number), f"It is day {number // 7}. "),
        )
        assert (len(turn.history), turn.found) == (2 * number, earlier and earlier.ids)
        days_pass(days)
    days_pass(33)
    with pytest.raises(NotFound):
        await take(sessions, after(turn), "Still there?")


async def test_a_conversation_lives_as_long_as_any_chain_that_left_it(sessions, days_pass):
    conversation = (await sessions.conversations.create(OWNER, {}, [])).id
    for question in "AB":
        last = await take(sessions, Storage(conversation, store=True), question)
    for _ in range(3):
        days_pass(29)
        assert (await take(sessions, Storage(None, last.id), "Unstored.")).history[::2] == ["A", "B"]
    days_pass(31)
    assert (await take(sessions, Storage(None, last.id), "Unstored.")).history[::2] == ["A", "B"]


async def test_the_gaps_of_a_chain_live_as_long_as_it_does(store, sessions, days_pass):
    turns = await chain_of(sessions, 50)
    for turn in turns[2:-1]:
        await sessions.responses.delete(OWNER, turn.id)
    for _ in range(40):
        days_pass(2)
        turns.append(await take(sessions, after(turns[-1]), "More."))
    for turn in turns[49:]:
        assert (await take(Sessions(store, Settings()), after(turn), "?")).history[:6:2] == ["0", "1", "49"]


async def test_a_chain_is_followed_over_a_hole_that_the_first_release_left(store, sessions):
    """That release left no `gap` for a deleted response, and its links named only existing ones."""
    turns = await chain_of(sessions, 70)
    folders = [sessions.responses.folder(OWNER, turn.id) for turn in turns]
    links = [Link(**decode(link)) for link in await store.read([(folder, "link") for folder in folders])]
    living = [(folder, link.version) for folder, link in zip(folders, links, strict=True)]
    del living[2:35]
    await store.write([Change(folder, clear=True) for folder in folders[2:35]])
    for number in range(36, 70):
        link = replace(links[number], ancestors=living[: number - 33][::-1][:32])
        await store.write([Change(folders[number], put={"link": encode(asdict(link))})])
    for turn in turns[36:]:
        assert (await take(Sessions(store, Settings()), after(turn), "?")).history[:6:2] == ["0", "1", "35"]


async def test_a_conversation_is_listed_for_as_long_as_it_lives(sessions, days_pass):
    head = await sessions.conversations.create(OWNER, {}, [])
    for _ in range(3):
        days_pass(29)
        failing = await Turn(sessions, Storage(head.id, store=True, background=True), "Hi").begin()
        await failing.session.close()
    assert await sessions.conversations.page(OWNER, None, 9, newest_first=True) == [head]


@pytest.mark.parametrize(
    ("holder", "renewed"), [("conversation", True), ("response", True), ("later response", False)]
)
async def test_a_reference_renews_what_holds_its_item_unless_that_follows_others(
    sessions, days_pass, holder, renewed
):
    said = from_messages([assistant("A")])
    if holder == "conversation":
        head = await sessions.conversations.create(OWNER, {}, said)
        (item,) = items_of((await sessions.conversations.load(OWNER, head.id)).entries)
    else:
        earlier = None if holder == "response" else await take(sessions, after(None), "P")
        turn = await Turn(sessions, after(earlier), "Q").begin()
        (item,) = held(said, turn.id)
        await turn.session.commit([item], None, {"id": turn.id, "status": "completed", "output": [item]})
        await turn.session.close()

    async def is_found_after(days):
        days_pass(days)
        with suppress(Refusal):
            return await resolved([{"id": item["id"]}], "input", sessions, OWNER) == [item]
        return False

    assert [await is_found_after(days) for days in (29, 29, 33)] == [True, renewed, False]


@pytest.mark.parametrize(("days", "found"), [(29, True), (33, False)])
async def test_the_note_of_a_resent_transcript_expires_too(store, sessions, days_pass, days, found):
    await sessions.notebook(owner=OWNER).write("key", note_of([1]), [1])
    days_pass(days)
    assert bool(await Sessions(store, Settings()).notebook(owner=OWNER).find(["key"])) is found


@pytest.mark.parametrize(("days", "remembered"), [(0.99, True), (1.01, False)])
async def test_an_idempotency_key_is_remembered_for_a_day(sessions, days_pass, days, remembered):
    first = await sessions.repeats.claim(OWNER, "key", b"request")
    await sessions.conversations.create(OWNER, {}, [], first)
    await first.lease.give_up()
    days_pass(days)
    repeat = await sessions.repeats.claim(OWNER, "key", b"request")
    if is_new := isinstance(repeat, Claim):
        await repeat.lease.give_up()
    assert is_new is not remembered
