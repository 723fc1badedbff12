"""A trajectory on each real store, and on one that fails."""

import asyncio
import math

import pytest

from tests.unit.history.chats import sampling, system, user
from tests.unit.history.models import CHATML
from tests.unit.sessions.trajectories.harness import OWNER, Replica
from turnstile.errors import NotFound, Refusal, ServerError, Unavailable, Unsettled
from turnstile.sessions.stores import Change
from turnstile.sessions.trajectories.rollouts import rollouts_of

pytestmark = pytest.mark.anyio

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
HELLO = [user("Hello")]


@pytest.fixture(scope="module", autouse=True)
def profile():
    """Derives the profile ahead of the test, because that runs an event loop of its own."""
    return CHATML.profile


def saying(*pieces):
    return sampling(*pieces, CHATML.eos)


async def contents(store):
    names = [name async for page in store.scan() for name in page]
    return {name: await store.read_folder(name) for name in names}


class Flaky:
    """Fails the next writes that put a name beginning with `at`. With `lands`, it applies them first."""

    def __init__(self, store):
        self._store, self._times = store, 0
        self.read, self.read_folder = store.read, store.read_folder

    def fail(self, at, times=math.inf, *, lands=False):
        self._at, self._times, self._lands = at, times, lands

    async def write(self, changes, expect=None):
        if not (self._times and any(name.startswith(self._at) for change in changes for name in change.put)):
            return await self._store.write(changes, expect)
        self._times -= 1
        if self._lands:
            await self._store.write(changes, expect)
        raise Unsettled


async def test_turns_that_end_at_once_on_two_replicas_are_all_recorded_once(store):
    async with Replica(store) as one, Replica(store) as other:
        trajectory = await one.create()
        (root,) = await one.turn(trajectory, HELLO, saying("hel", "lo"))
        asked = [[*HELLO, root.message, user(f"Task {n}")] for n in range(12)]
        turns = [(one, other)[n % 2].turn(trajectory, asked[n], saying(f"Done {n}")) for n in range(12)]
        leaves = [said for (said,) in await asyncio.gather(*turns)]
        rollouts = await other.rollouts(trajectory)
    assert sorted(
        ([turn.id for turn in rollout.turns], list(rollout.token_ids)) for rollout in rollouts
    ) == sorted(([root.id, leaf.id], leaf.prompt + leaf.output) for leaf in leaves)


async def test_deleting_leaves_nothing_even_of_a_turn_that_was_running(store):
    async with Replica(store) as one, Replica(store) as other:
        trajectory = await one.create()
        await one.turn(trajectory, HELLO, saying("Hi"))
        await one.turn(
            trajectory, HELLO, saying("Ho"), meanwhile=lambda _: other.trajectories.delete(OWNER, trajectory)
        )
        with pytest.raises(NotFound):
            await one.turn(trajectory, HELLO, saying("Hi"))
    assert await contents(store) == {}


@on_sqlite
async def test_it_expires_once_it_has_been_idle(store):
    async with Replica(store, store_ttl=1000) as replica, Replica(store, store_ttl=0.5) as brief:
        used, idle = await brief.create(), await brief.create()
        await replica.turn(used, HELLO, saying("Hi"))
        await asyncio.sleep(0.6)
        assert len(await replica.rollouts(used)) == 1
        with pytest.raises(NotFound):
            await replica.read(idle)


@on_sqlite
async def test_a_replica_forgets_the_turns_that_an_older_copy_lacks(store):
    async with Replica(store) as one, Replica(store) as other:
        trajectory = await one.create()
        ((folder, backup),) = (await contents(store)).items()
        await one.turn(trajectory, HELLO, saying("hel", "lo"))
        await store.write([Change(folder, clear=True, put=backup, ttl=1000)])
        (first,) = await other.turn(trajectory, HELLO, saying("he", "llo"))
        (second,) = await one.turn(trajectory, [*HELLO, first.message, user("Again")], saying("Hi"))
    assert second.prompt[: len(first.prompt + first.output)] == first.prompt + first.output


@on_sqlite
@pytest.mark.parametrize("shape", ["chain", "choices", "retries", "clock"])
async def test_it_grows_with_its_tokens_and_not_with_its_prompts(store, shape):
    messages, tokens = [system(" ".join(map(str, range(1500))))], 0
    async with Replica(store) as replica:
        trajectory = await replica.create()
        for number in range(12):
            if shape == "clock":
                messages[0] = system(f"At {number}: {messages[0]['content'].rpartition(':')[2].strip()}")
            asked = [*messages, user(f"Question {number}. " * 20)]
            outputs = [
                saying(f"Reply {number}, {index}. " * 20) for index in range(4 if shape == "choices" else 1)
            ]
            for _ in range(3 if shape == "retries" else 1):
                said = await replica.turn(trajectory, asked, *outputs)
                tokens += sum(map(len, outputs))
            messages = [*asked, said[0].message]
        snapshot = await replica.read(trajectory)
    assert list(snapshot.tree.ids(len(snapshot.tree.nodes) - 1)) == said[-1].prompt + said[-1].output
    assert snapshot.head.size < 5 * len(said[0].prompt) + 9 * tokens + 1200 * snapshot.head.turns


@on_sqlite
async def test_a_turn_past_the_limit_is_refused_and_so_are_later_ones_before_they_sample(store):
    async with Replica(store, max_conversation_size=4096) as replica:
        trajectory = await replica.create()
        await replica.turn(trajectory, HELLO, saying("Hi"))
        for output in (saying("word " * 500), saying("Hi")):
            with pytest.raises(Refusal, match="limit of 4096 bytes"):
                await replica.turn(trajectory, HELLO, output)
        snapshot = await replica.read(trajectory)
    assert (snapshot.head.turns, snapshot.running, snapshot.lost) == (1, 0, 1)


@on_sqlite
async def test_a_token_that_was_forced_into_a_reply_is_masked(store):
    async with Replica(store) as replica:
        trajectory = await replica.create()
        await replica.turn(trajectory, HELLO, saying("a", "b", "c"), forced=[1])
        (rollout,) = await replica.rollouts(trajectory)
    assert list(rollout.loss_mask[-5:]) == [0, 1, 0, 1, 1]
    assert [math.isnan(value) for value in rollout.logprobs[-5:]] == [True, False, True, False, False]


@on_sqlite
@pytest.mark.parametrize(
    ("at", "times", "lands", "answered", "recorded", "lost"),
    [
        ("turn:", 1, False, True, 2, 0),
        ("turn:", 2, True, True, 2, 0),
        ("turn:", math.inf, False, False, 0, 1),
        ("turn:1", math.inf, False, False, 1, 1),
        ("begun:", 1, True, True, 2, 0),
        ("holder", math.inf, False, False, 0, 0),
    ],
)
async def test_whatever_write_fails_a_turn_is_recorded_once_or_refused_and_counted(
    store, at, times, lands, answered, recorded, lost
):
    async with Replica(flaky := Flaky(store), commit_time=0.1, lock_time=1) as replica:
        trajectory = await replica.create()
        flaky.fail(at, times, lands=lands)
        turn = replica.turn(trajectory, HELLO, saying("Hi"), saying("Ho"))
        (outcome,) = await asyncio.gather(turn, return_exceptions=True)
        snapshot = await replica.read(trajectory)
    assert isinstance(outcome, list if answered else Unavailable)
    assert (snapshot.head.turns, snapshot.running, snapshot.lost) == (recorded, 0, lost)


@on_sqlite
async def test_a_hang_up_that_cannot_be_recorded_is_counted_and_logged(store, caplog):
    async def hang_up(turn):
        flaky.fail("turn:")
        turn.hang_up()

    async with Replica(flaky := Flaky(store), commit_time=0) as replica:
        trajectory = await replica.create()
        await replica.turn(trajectory, HELLO, sampling("Hi"), meanwhile=hang_up)
        assert (await replica.read(trajectory)).lost == 1
    assert "lost to its trajectory" in caplog.text


@on_sqlite
async def test_a_turn_whose_server_died_is_running_until_its_lease_ends_and_then_lost(store):
    async with Replica(store) as replica:
        trajectory = await replica.create()
        mark = await (await replica.trajectories.open(OWNER, trajectory)).begin()
        mark.lease.forget()
        before = await replica.read(trajectory)
        await store.write([mark.lease.release])
        after = await replica.read(trajectory)
    assert [(snapshot.running, snapshot.lost) for snapshot in (before, after)] == [(1, 0), (0, 1)]


@on_sqlite
async def test_a_hang_up_during_the_write_records_the_turn_once(store):
    async def write_slowly(changes, expect=None):
        if any("turn:0" in change.put for change in changes):
            turn.cancel()
            await asyncio.sleep(0.01)
        return await store.write(changes, expect)

    slow = Flaky(store)
    slow.write = write_slowly
    async with Replica(slow) as replica:
        trajectory = await replica.create()
        turn = asyncio.create_task(replica.turn(trajectory, HELLO, saying("Hi"), saying("Ho")))
        await asyncio.wait([turn])
        assert [rollout.turns[0].choice for rollout in await replica.rollouts(trajectory)] == [0, 1]


@on_sqlite
async def test_a_reply_without_its_logprobs_is_an_error(store):
    async def lose_one(turn):
        turn.choices[0].logprobs.pop()

    async with Replica(store) as replica:
        trajectory = await replica.create()
        with pytest.raises(ServerError, match="logprob"):
            await replica.turn(trajectory, HELLO, saying("Hi"), meanwhile=lose_one)
        snapshot = await replica.read(trajectory)
    assert (list(rollouts_of(snapshot.tree)), snapshot.lost) == ([], 1)


@on_sqlite
async def test_reading_does_not_renew_it(store):
    async with Replica(store, store_ttl=1000) as writer, Replica(store, store_ttl=10**6) as reader:
        trajectory = await writer.create()
        await writer.turn(trajectory, HELLO, saying("Hi"))
        assert len(await reader.rollouts(trajectory)) == 1
    assert max([left async for page in store.scan() for left in page.values()]) < 2000
