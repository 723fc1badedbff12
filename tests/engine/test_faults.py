"""No turn is lost or doubled, whatever befalls the store. Clients use OpenAI's SDK, which retries."""

import asyncio
import inspect
import json
import math
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import wraps
from uuid import uuid4

import openai
import pytest

from tests.support.apis import post, user
from tests.support.checkpoint import prompt_ids
from tests.support.live import Running
from tests.support.processes import eventually
from tests.support.prompts import END
from tests.support.proxy import FOREVER, Fault
from tests.support.rigs import RIGS, ValkeyNode
from tests.support.script import say
from tests.support.server import FORKED, Server
from tests.support.talkers import ACKNOWLEDGED, REFUSED, REPLY, UNKNOWN, Talkers, Turn, listed, take
from turnstile.sessions.stores import Change, open_store

SEED = 1
COMMIT, LOCK = REPLY.encode(), b"lease:conversation:"
"""What the proxy knows these calls by."""

COMMIT_TIME = 3
# No lock expires within a test, so one that is left behind shows.
SETTINGS = {"TURNSTILE_LOCK_TIME": "10m", "TURNSTILE_COMMIT_TIME": COMMIT_TIME}


class Trial:
    """A server, its store, and the things that can go wrong. Each of those checks that it has hit a call."""

    def __init__(self, rig, server):
        self.rig, self.proxy, self.server = rig, rig.proxy, server
        self.client = server.openai().with_options(max_retries=openai.DEFAULT_MAX_RETRIES)

    def errors(self):
        return self.server.metric("turnstile_store_errors_total")

    def on_the_store(self, work):
        async def run():
            store = await open_store(self.rig.url, timeout=30)
            try:
                return await work(store)
            finally:
                await store.close()

        return asyncio.run(run())

    def folders(self, prefix):
        async def read(store):
            names = {name async for page in store.scan(prefix) for name in page}
            return {name: folder for name in names if (folder := await store.read_folder(name))}

        return self.on_the_store(read)

    def folder_of(self, conversation):
        folders = self.folders("conversation:")
        return next(name for name in folders if conversation.encode() in folders[name]["head"])

    def messages(self, conversation):
        items = self.client.conversations.items.list(conversation, order="asc", limit=100)
        return [{"role": item.role, "content": item.content[0].text} for item in items]

    def is_free(self, conversation):
        return post(self.server, "chat", say(END), conversation=conversation).is_success

    def network(self, seconds=0.0, **how):
        """The fault lasts for `seconds` from when it has hit all the calls that it is to, or the first."""
        fault = self.proxy.inject(**how)
        eventually(lambda: fault.hits >= (fault.times if fault.times < math.inf else 1), 120)
        time.sleep(seconds)
        self.proxy.heal()

    def during(self, fault, seconds):
        """The fault lasts for `seconds` from when the server has first run into it."""
        before = self.errors()
        with fault:
            eventually(lambda: self.errors() > before, 120)
            time.sleep(seconds)

    @contextmanager
    def full(self):
        """PostgreSQL has room in its pages for a while after the disk has none, and this uses it up."""
        with self.rig.full():

            def refused():
                items = [user(random.randbytes(2**17).hex())]
                return self.server.http.post("/v1/conversations", json={"items": items}).status_code == 503

            eventually(refused)
            yield

    def lapse_the_leases(self, taker=None):
        async def clear(store):
            names = [name async for page in store.scan("lease:") for name in page]
            put = {"holder": taker} if taker else {}
            return names and await store.write([Change(name, clear=True, put=put, ttl=600) for name in names])

        eventually(lambda: self.on_the_store(clear))


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with ExitStack() as running:
        started = {}
        for kind, set_up in RIGS.items():
            folder = tmp_path_factory.mktemp(kind)
            rig = running.enter_context(set_up(folder))
            server = running.push(Server(folder, *rig.flags, TURNSTILE_STORE=rig.url, **SETTINGS, **FORKED))
            started[kind] = Trial(rig, server)
        for trial in started.values():
            trial.server.ready()
        yield started


def on(*kinds):
    """Runs a test on these stores side by side, as it mostly waits. Its first argument is a `Trial`."""

    def decorate(test):
        def on_one(kind, trial, case):
            try:
                test(trial, **case)
            except Exception as error:
                error.add_note(f"The store was {kind}.")
                raise
            finally:
                if trial.proxy:
                    trial.proxy.heal()

        @wraps(test)
        def on_all(trials, **case):
            with ThreadPoolExecutor(len(kinds)) as threads:
                runs = [threads.submit(on_one, kind, trials[kind], case) for kind in kinds]
            if errors := [run.exception() for run in runs if run.exception()]:
                raise BaseExceptionGroup("The test failed", errors) if errors[1:] else errors[0]

        first, *others = inspect.signature(test).parameters.values()
        on_all.__signature__ = inspect.Signature([first.replace(name="trials"), *others])
        return on_all

    return decorate


on_the_network = on("valkey", "postgresql")


def schedule(trial, talkers, dice):
    rig = trial.rig

    def late():
        return dice.uniform(2.5, 3.5)

    def back_up():
        with rig.backed_up():
            trial.on_the_store(lambda store: store.sweep())
            talkers.wait_for(20)

    def blackout():
        silence = Fault(times=math.inf, drops_answer=True)
        trial.network(COMMIT_TIME + 2, on=COMMIT, drops_answer=True, then=silence)

    def fill():
        with trial.full():  # For as long as the SDK goes on trying.
            assert talkers.take(Turn("latecomer turn 0", "responses")).outcome == REFUSED

    faults = [trial.lapse_the_leases, trial.lapse_the_leases, fill]
    if trial.proxy:
        faults += [
            lambda: trial.network(3, times=math.inf, answer_delay=late()),
            lambda: trial.network(2.5, on=COMMIT, times=math.inf, answer_delay=FOREVER),
            lambda: trial.network(late(), on=COMMIT, times=math.inf, request_delay=FOREVER),
            lambda: trial.network(0.1, on=COMMIT, times=12, drops_answer=True),
            lambda: trial.network(0.1, on=LOCK, times=6, drops_answer=True),
            lambda: trial.network(0.1, times=20, drops_answer=True),
            blackout,
            lambda: eventually(trial.proxy.reset),
            lambda: trial.during(rig.down(), dice.uniform(0, 1.5)),
            lambda: trial.during(rig.failing_over(), dice.uniform(0, 1)),
        ]
    else:
        faults += [
            back_up,
            lambda: trial.during(rig.locked(), dice.uniform(0, 1)),
            lambda: trial.during(rig.locked(), COMMIT_TIME + 1),
        ]
    return dice.sample(faults, len(faults))


def prompts_by_tag(server):
    prompts = defaultdict(list)
    for entry in map(json.loads, (server.folder / "puppet.jsonl").read_text().splitlines()):
        prompts[entry["tag"]].append(entry.get("prompt"))
    return prompts


def chain_before(turn):
    return [*chain_before(turn.previous), *turn.previous.messages] if turn.previous else []


@on(*RIGS)
def test_through_every_fault_each_acknowledged_turn_stands_once_and_no_refused_one(trial):
    talkers = Talkers(trial.client, SEED)
    with talkers.talking(8):
        for fault in schedule(trial, talkers, random.Random(SEED)):
            talkers.wait_for(12)
            fault()
        talkers.wait_for(12)
    turns = {turn.name: turn for turn in talkers.turns}

    # From the store itself, because no client has the id of a copy, or of what it was not told of.
    conversations = {
        (made := json.loads(folder["head"])["id"]): trial.messages(made)
        for folder in trial.folders("conversation:").values()
        if b" turn " in folder["turn:0"]
    }
    responses = [json.loads(folder["response"]) for folder in trial.folders("response:").values()]
    finished = [response for response in responses if response["status"] == "completed"]
    as_responses = Counter(
        response["output"][0]["content"][0]["text"].removeprefix(REPLY) for response in finished
    )
    in_conversations = Counter(message["content"] for said in conversations.values() for message in said[::2])

    allowed = {ACKNOWLEDGED: [{1}], REFUSED: [{0}], UNKNOWN: [{0}, {1}]}
    wrong = []
    for name, turn in turns.items():
        copies = {in_conversations[name]} if turn.conversation or turn.way == "create" else set()
        copies |= {as_responses[name]} if turn.way in ("responses", "background") else set()
        if copies not in allowed[turn.outcome]:
            wrong.append((copies, turn))
    assert not wrong

    before = {name: chain_before(turn) for name, turn in turns.items() if turn.outcome == ACKNOWLEDGED}
    for said in conversations.values():
        names = [message["content"] for message in said[::2]]
        assert said == [message for name in names for message in turns[name].messages]
        for talker in {name.partition(" turn ")[0] for name in names}:
            numbers = [int(name.split()[-1]) for name in names if name.startswith(f"{talker} turn")]
            assert numbers == sorted(numbers)
        before |= {name: said[: 2 * index] for index, name in enumerate(names)}

    prompts = prompts_by_tag(trial.server)
    for name, history in before.items():
        if turns[name].way not in ("create", "items"):
            assert prompt_ids([*history, user(name)]) in prompts[turns[name].script["tag"]], turns[name]

    eventually(lambda: not trial.folders("lease:"))
    assert trial.is_free(turns["shared turn 0"].conversation)
    assert set(conversations) <= set(listed(trial.server))
    assert "Traceback" not in trial.server.log


def new_turn(trial, way, **how):
    return Turn(uuid4().hex, way, conversation=trial.client.conversations.create().id, **how)


def generations(trial, turn):
    return len(trial.server.events(turn.script, "start"))


def go_silent_at_the_commit(trial):
    trial.proxy.inject(on=COMMIT, drops_answer=True, then=Fault(times=math.inf, drops_answer=True))


@pytest.mark.parametrize(
    ("way", "stream", "how"),
    [
        pytest.param("chat", False, {"answer_delay": 2.5}, id="late answer"),
        pytest.param("responses", True, {"request_delay": FOREVER}, id="overtaken by its retry"),
        pytest.param("chat", True, {"drops_answer": True}, id="chat"),
        pytest.param("responses", False, {"drops_answer": True}, id="responses"),
        pytest.param("background", False, {"drops_answer": True}, id="background"),
        pytest.param("items", False, {"drops_answer": True}, id="items"),
    ],
)
@on_the_network
def test_a_commit_that_gets_no_answer_in_time_is_settled_without_its_client_knowing(trial, way, stream, how):
    turn = new_turn(trial, way, stream=stream)
    fault = trial.proxy.inject(on=COMMIT, **how)
    take(trial.server.openai(), turn)
    trial.proxy.heal()
    assert (turn.outcome, fault.hits, generations(trial, turn)) == (ACKNOWLEDGED, 1, way != "items")
    assert trial.is_free(turn.conversation)
    assert trial.messages(turn.conversation)[:-2] == turn.messages


@pytest.mark.parametrize("way", ["chat", "responses"])
@on_the_network
def test_a_commit_that_stays_unknown_is_not_sent_again_by_the_sdk(trial, way):
    turn = new_turn(trial, way)
    go_silent_at_the_commit(trial)
    take(trial.client, turn)
    trial.proxy.heal()
    assert (turn.answer.status_code, turn.answer.headers["x-should-retry"]) == (503, "false")
    assert turn.answer.request.headers["x-stainless-retry-count"] == "0"
    assert trial.messages(turn.conversation) == turn.messages


@on_the_network
def test_with_a_key_a_commit_that_stays_unknown_may_be_sent_again(trial):
    turn = new_turn(trial, "chat", keyed=True)
    fields = {"messages": turn.messages[:1], "conversation": turn.conversation}
    go_silent_at_the_commit(trial)
    first = post(trial.server, "chat", turn.script, headers={"Idempotency-Key": turn.name}, **fields)
    trial.proxy.heal()
    again = post(trial.server, "chat", turn.script, headers={"Idempotency-Key": turn.name}, **fields)
    assert (first.status_code, "x-should-retry" in first.headers) == (503, False)
    assert again.json()["choices"][0]["message"]["content"] == REPLY + turn.name
    assert (trial.messages(turn.conversation), generations(trial, turn)) == (turn.messages, 1)


@pytest.mark.parametrize("delay", ["answer_delay", "request_delay"])
@on_the_network
def test_a_lock_that_is_taken_too_late_is_not_left_behind(trial, delay):
    turn = new_turn(trial, "chat")
    fault = trial.proxy.inject(on=f"lease:{trial.folder_of(turn.conversation)}".encode(), **{delay: FOREVER})
    take(trial.server.openai(), turn)
    trial.proxy.heal()
    assert (fault.hits, turn.outcome) == (1, REFUSED)
    time.sleep(0.1)  # For a late request to land.
    eventually(lambda: trial.is_free(turn.conversation))


@on(*RIGS)
def test_a_turn_whose_lock_has_lapsed_stands_unless_another_has_taken_the_lock(trial):
    conversation = trial.client.conversations.create().id
    for taker, refused in [(None, False), (b"another process", True)]:
        running = Running(trial.server, conversation=conversation, stream=True)
        running.entry()
        trial.lapse_the_leases(taker)
        assert (bool(running.cancel().error), len(trial.messages(conversation))) == (refused, 2)
    assert post(trial.server, "chat", say(END), conversation=conversation).status_code == 409
    trial.lapse_the_leases()


@on_the_network
def test_the_first_turn_after_a_failover_goes_to_the_new_primary(trial):
    first = take(trial.client, new_turn(trial, "chat"))
    with trial.rig.failing_over():
        pass
    second = take(trial.server.openai(), Turn("after", "chat", conversation=first.conversation))
    assert second.outcome == ACKNOWLEDGED
    assert trial.messages(first.conversation) == first.messages + second.messages


@on_the_network
def test_after_a_failover_that_lost_a_write_the_prompt_has_the_turn_that_took_its_place(trial):
    """One server plays both replicas: the one that wrote `kept`, and the one that has `lost` in its cache."""
    rig, first = trial.rig, take(trial.client, new_turn(trial, "chat"))
    kept, lost, last = (Turn(name, "chat", conversation=first.conversation) for name in ("kept", "lost", "?"))
    with rig.split():
        for node, turn in [(rig.replica, kept), (rig.primary, lost), (rig.replica, last)]:
            rig.lead_to(node)
            assert take(trial.client, turn).outcome == ACKNOWLEDGED
            assert trial.messages(first.conversation)[-2:] == turn.messages
    prompt = prompt_ids([*first.messages, *kept.messages, user(last.name)])
    assert trial.server.given(last.script)["prompt"] == prompt


@on(*RIGS)
def test_a_full_store_refuses_before_the_engine_is_asked_and_lets_its_owners_read_and_delete(trial):
    client = trial.client
    kept, doomed = (take(client, new_turn(trial, "responses")) for _ in range(2))
    alone = take(client, Turn(uuid4().hex, "responses"))
    refused = [
        Turn("a", "chat", conversation=kept.conversation),
        Turn("b", "responses", stream=True, conversation=kept.conversation),
        Turn("c", "items", conversation=kept.conversation),
        Turn("d", "responses"),
        Turn("e", "responses", previous=alone),
        Turn("f", "background"),
    ]
    with trial.full():
        for turn in refused:
            take(trial.server.openai(), turn)
            assert (turn.outcome, generations(trial, turn)) == (REFUSED, 0)
            assert "store is full" in turn.error
        assert post(trial.server, "responses", say(END), store=False).is_success
        assert client.responses.retrieve(alone.id).output_text == REPLY + alone.name
        assert kept.conversation in listed(trial.server)

        reply, _ = client.conversations.items.list(kept.conversation)
        client.conversations.items.delete(reply.id, conversation_id=kept.conversation)
        client.conversations.delete(doomed.conversation)
        client.responses.delete(alone.id)
        assert trial.messages(kept.conversation) == kept.messages[:1]
        for path in (
            f"conversations/{doomed.conversation}",
            f"responses/{doomed.id}",
            f"responses/{alone.id}",
        ):
            assert trial.server.http.get(f"/v1/{path}").status_code == 404
    eventually(lambda: trial.is_free(kept.conversation))


@on("sqlite", "valkey")
def test_a_reply_that_had_begun_when_the_store_filled_can_be_cancelled_and_is_stored(trial):
    conversation = trial.client.conversations.create().id
    running = Running(trial.server, conversation=conversation, stream=True)
    running.entry()
    with trial.full():
        trial.server.http.post(f"/v1/conversations/{conversation}/cancel").raise_for_status()
        answer = running.answer.result()
        assert (answer.stop, answer.error) == ("cancelled", None)
        assert trial.messages(conversation)[-1]["content"] == answer.text
    eventually(lambda: trial.is_free(conversation))


def test_a_url_that_can_never_work_stops_the_start_with_the_stores_own_message(tmp_path):
    with ValkeyNode(tmp_path / "valkey", "--requirepass", "secret") as node, ExitStack() as running:
        url = f"valkey://:mistaken@127.0.0.1:{node.port}"
        server = running.push(Server(tmp_path, TURNSTILE_STORE=url, **FORKED))
        assert server.process.wait(600) != 0
    assert "cannot be used: invalid username-password pair" in server.log
    assert [text for text in ("mistaken", "Traceback", "EngineCore") if text in server.log] == []
