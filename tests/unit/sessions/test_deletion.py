"""Deleted means gone: from the store, as text and as ids, and from every replica's next prompt."""

import pytest

from tests.unit.sessions.turns import OWNER, Turn, after, holds, ids_of, note_of, take
from turnstile.errors import NotFound, Refusal
from turnstile.sessions.entries import items_of
from turnstile.sessions.session import Sessions, Storage
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio

SECRET = "The password is a barn owl in a waistcoat."


@pytest.fixture
def here(store):
    return Sessions(store, Settings())


@pytest.fixture
def there(store):
    return Sessions(store, Settings())


@pytest.fixture
async def conversation(here):
    return (await here.conversations.create(OWNER, {}, [])).id


@pytest.fixture(params=["", "It is {} o'clock. "], ids=["steady", "clock"])
def instructions(request):
    """A clock makes each prompt differ at its start, so each turn's ids contain all the earlier turns."""
    return request.param.format


async def delete_the_secret(sessions, conversation):
    items = items_of((await sessions.conversations.load(OWNER, conversation)).entries)
    (item,) = (item for item in items if SECRET in str(item))
    await sessions.conversations.delete_item(OWNER, conversation, item["id"])


@pytest.mark.parametrize("ends", [False, True], ids=["running", "ended"])
async def test_a_background_turn_goes_with_its_conversation(store, here, there, conversation, ends):
    turn = await Turn(here, Storage(conversation, store=True, background=True), SECRET).begin()
    assert await holds(store, SECRET)
    await there.conversations.delete(OWNER, conversation)
    if ends:
        await turn.end()
    with pytest.raises(NotFound):
        await there.responses.inputs(OWNER, turn.id)
    assert not await holds(store, SECRET)
    await turn.session.close()


async def test_a_failed_background_turn_goes_with_its_conversation(store, here, conversation):
    turn = await Turn(here, Storage(conversation, store=True, background=True), SECRET).begin()
    await turn.session.fail({"id": turn.id, "status": "failed"})
    await turn.session.close()
    await here.conversations.delete(OWNER, conversation)
    assert not await holds(store, SECRET)


async def test_a_background_response_that_is_deleted_while_it_runs_stays_deleted(store, here, there):
    turn = await Turn(here, Storage(store=True, background=True), SECRET).begin()
    await there.responses.delete(OWNER, turn.id)
    with pytest.raises(Refusal, match="deleted"):
        await turn.end()
    assert not await holds(store, SECRET)


async def test_an_item_leaves_later_turns_and_the_chains_that_left_its_conversation(
    store, here, there, conversation, instructions
):
    for hour, question in enumerate(["First.", SECRET, "Third.", "Fourth."]):
        last = await take(here, Storage(conversation, store=True), question, instructions(hour))
    branch = await take(here, after(last), "Aside.", instructions(5))
    branch = await take(here, after(branch), "Further aside.", instructions(6))
    await delete_the_secret(there, conversation)
    assert not await holds(store, SECRET)
    for storage in (Storage(conversation), after(branch)):
        turn = await take(here, storage, "And now?", instructions(7))
        assert ("Third." in turn.history, SECRET in turn.history, turn.found) == (True, False, None)
    assert not await holds(store, SECRET)


@pytest.mark.parametrize("turns_since", [1, 40])
async def test_a_response_leaves_the_rest_of_its_chain(store, here, there, instructions, turns_since):
    first = await take(here, after(None), "First.", instructions(0))
    last = secret = await take(here, after(first), SECRET, instructions(1))
    for number in range(turns_since):
        last = await take(here, after(last), f"Question {number}.", instructions(number + 2))
    running = await Turn(here, after(last), "Meanwhile.", instructions(98)).begin()
    await there.responses.delete(OWNER, secret.id)
    await running.end()
    assert not await holds(store, SECRET)
    turn = await take(here, after(running), "And now?", instructions(99))
    assert turn.history[::2] == ["First.", *(f"Question {n}." for n in range(turns_since)), "Meanwhile."]
    assert not await holds(store, SECRET)


async def test_a_response_can_be_deleted_and_asked_for_again_from_the_same_ids(store, here, instructions):
    turn = None
    for hour, question in enumerate(["First.", "Second.", "Third.", SECRET]):
        earlier, turn = turn, await take(here, after(turn), question, instructions(hour))
    await here.responses.delete(OWNER, turn.id)
    assert not await holds(store, SECRET)
    assert (await take(here, after(earlier), "Again.")).found == earlier.ids


async def test_a_chain_holds_together_however_many_links_are_deleted(here, there):
    turns = [None]
    for number in range(75):
        turns.append(await take(here, after(turns[-1]), str(number)))
    for turn in turns[3:-1]:
        await here.responses.delete(OWNER, turn.id)
    for sessions in (here, there):
        assert (await take(sessions, after(turns[-1]), "And now?")).history[::2] == ["0", "1", "74"]


async def test_the_notes_of_an_unstored_request_stay_in_its_process(store, here, there):
    ids = ids_of(SECRET)
    await here.notebook(private=True).write("key", note_of(ids), ids)
    assert (await holds(store, SECRET), await there.notebook().find(["key"])) == (False, {})

    # A request whose note goes to the store must not build on them either.
    assert await here.notebook().find(["key"]) == {}
    notebook = here.notebook(private=True)
    assert (list(await notebook.find(["key"])), await notebook.ids("key")) == (["key"], ids)


async def test_a_conversation_spares_a_response_that_has_since_taken_the_id_of_one_of_its_own(
    here, conversation
):
    own = await take(here, Storage(conversation, store=True), SECRET)
    unrelated = Turn(here, after(None), "Unrelated.")
    unrelated.id = own.id
    await (await unrelated.begin()).end()
    await delete_the_secret(here, conversation)
    await here.conversations.delete(OWNER, conversation)
    assert (await take(here, after(unrelated), "?")).history[0] == "Unrelated."
