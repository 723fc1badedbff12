"""What the store's settings bound: a history's length and lifetime, its cache, and a commit's wait."""

from contextlib import nullcontext

import pytest

from tests.unit.sessions.turns import OWNER, Metered, Turn, after, ids_of, note_of, take
from turnstile.errors import Refusal, Unavailable
from turnstile.sessions.items import from_messages
from turnstile.sessions.session import Sessions, Storage
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio

one_store = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
DAY = 86400


async def new_conversation(sessions, *texts):
    items = from_messages([{"role": "user", "content": text} for text in texts])
    return Storage((await sessions.conversations.create(OWNER, {}, items)).id)


@one_store
@pytest.mark.parametrize("way", ["conversation", "chain"])
async def test_no_turn_is_taken_past_the_limit_on_items(store, way):
    sessions, turn = Sessions(store, Settings(max_conversation_items=5)), None
    conversation = await new_conversation(sessions) if way == "conversation" else None
    for question in "ABC":
        turn = await take(sessions, conversation or after(turn), question)
    refused = Turn(sessions, conversation or after(turn), "D")
    with pytest.raises(Refusal, match="limit of 5 items"):
        await refused.begin()
    await refused.session.close()


async def test_a_history_outlives_store_ttl_by_at_most_8_percent(store):
    settings, turn = Settings(store_ttl="100d"), None
    conversation = await new_conversation(Sessions(store, settings))
    for question in "ABC":  # Each in a process that has to read, and so renew, what came before.
        await take(Sessions(store, settings), conversation, question)
        turn = await take(Sessions(store, settings), after(turn), question)
    lifetimes = {folder: left / DAY async for page in store.scan() for folder, left in page.items()}
    assert max(lifetimes.values()) <= 108
    histories = [
        left for folder, left in lifetimes.items() if folder.startswith(("conversation", "response"))
    ]
    assert (len(histories), min(histories) > 99.9) == (4, True)


@one_store
async def test_histories_that_overflow_the_cache_do_not_push_out_an_unstored_note(store):
    sessions, ids = Sessions(store, Settings(store_cache_size="1MiB")), ids_of("Unstored.")
    await sessions.notebook(private=True).write("key", note_of(ids), ids)
    for number in range(30):
        storage = await new_conversation(sessions, f"{number}" + "word " * 20_000)
        await sessions.conversations.load(OWNER, storage.conversation)
    assert await sessions.notebook(private=True).find(["key"]) == {"key": note_of(ids)}


class Failing(Metered):
    """Refuses its next few writes."""

    failures = 0

    async def write(self, changes, expect=None):
        if self.failures:
            self.failures -= 1
            raise Unavailable("The store is down.")
        return await super().write(changes, expect)


@one_store
@pytest.mark.parametrize(("commit_time", "stored"), [("10m", ["Q", "Yes."]), (0, [])])
async def test_a_finished_reply_waits_commit_time_for_a_store_that_is_down(store, commit_time, stored):
    sessions = Sessions(failing := Failing(store), Settings(commit_time=commit_time, lock_time="10m"))
    conversation = await new_conversation(sessions)
    turn = await Turn(sessions, conversation, "Q").begin()
    failing.failures = 3 if stored else 1
    with nullcontext() if stored else pytest.raises(Unavailable):
        await turn.end()
    assert (await take(sessions, conversation, "And?")).history == stored
