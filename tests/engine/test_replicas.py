"""Two servers on one Valkey. The last tests take away the store, and then a server."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Timer

import httpx
import pytest
import redis

from tests.support.apis import ask, assistant, events_of, post, user
from tests.support.live import ENDLESS, Running, hanging_up
from tests.support.open_responses import assert_conforms
from tests.support.processes import Valkey, eventually
from tests.support.prompts import END, SAMPLED, next_turn, prompt_for
from tests.support.script import ids, say
from tests.support.server import FORKED, Server
from tests.support.trajectories import Trajectory, sampled_in


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as started:
        yield started


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, valkey):
    settings = {"TURNSTILE_STORE": valkey.url, "TURNSTILE_LOCK_TIME": "3s", "TURNSTILE_COMMIT_TIME": "1s"}
    servers = [Server(tmp_path_factory.mktemp("replica"), **settings, **FORKED) for _ in range(2)]
    try:
        yield [server.ready() for server in servers]
    finally:
        for server in servers:
            server.kill()


def new_conversation(server):
    return server.openai().conversations.create().id


def test_turns_alternate_between_replicas(replicas):
    fields = {"conversation": new_conversation(replicas[0]), "history": SAMPLED}
    expected = prompt_for(replicas[1], [user("R")], "chat", "hel", "lo", END, **fields)
    for server in replicas * 2:
        expected += ids("hel", "lo") + next_turn("R")
        assert prompt_for(server, [user("R")], "responses", "hel", "lo", END, **fields) == expected


def test_a_trajectory_is_recorded_and_read_on_either_replica(replicas):
    trajectory, messages = Trajectory(replicas[0]), []
    for server in replicas * 2:
        messages.append(user("R"))
        messages.append(
            assistant(ask(trajectory.on(server), "chat", say("hel", "lo", END), messages=messages).text)
        )
    assert [sampled_in(*trajectory.rollouts(server)) for server in replicas] == [
        ids("hel", "lo", END) * 4
    ] * 2


def test_a_lock_and_a_cancel_cross_between_replicas(replicas):
    here, there = replicas
    conversation = new_conversation(here)
    running = Running(here, conversation=conversation)
    running.entry(tokens=200)  # Four seconds, by when a lock that was not renewed would have expired.
    assert post(there, "chat", say(), conversation=conversation).status_code == 409
    assert running.cancel(there).stop == "cancelled"
    assert post(there, "chat", say(END), conversation=conversation).status_code == 200


@pytest.mark.parametrize(("api", "stream"), [("chat", True), ("responses", False)])
def test_a_turn_that_is_kept_on_a_slow_replica_is_waited_for_on_another(replicas, api, stream):
    here, there = replicas
    fields = {"conversation": new_conversation(here)}
    with hanging_up(here, api, say("Good", step_ms=20), stream=stream, on_disconnect="keep", **fields):
        here.process.send_signal(signal.SIGSTOP)
    Timer(0.4, here.process.send_signal, [signal.SIGCONT]).start()
    assert ids("Good")[0] in prompt_for(there, [user("Go on")], api, **fields)


def test_a_background_turn_is_followed_and_cancelled_on_another_replica(replicas):
    here, there = replicas
    conversation = new_conversation(here)
    running = Running(here, "responses", conversation=conversation, background=True, stream=True)
    response_id = running.entry()["id"]
    with there.http.stream("GET", f"/v1/responses/{response_id}?stream=true&starting_after=2") as resumed:
        eventually(lambda: there.openai().responses.retrieve(response_id).output_text)
        assert there.http.post(f"/v1/conversations/{conversation}/cancel").json()["id"] == response_id
        assert post(there, "chat", say(END), conversation=conversation).status_code == 200
        assert events_of(resumed.read().decode()) == running.answer.result().events[3:]


def test_a_background_response_is_cancelled_though_its_replica_is_slow_to_answer(replicas):
    here, there = replicas
    started = post(here, "responses", say(step_ms=20), background=True, max_tokens=ENDLESS).json()
    here.process.send_signal(signal.SIGSTOP)
    Timer(0.8, here.process.send_signal, [signal.SIGCONT]).start()
    assert there.openai().responses.cancel(started["id"]).status == "cancelled"


def test_a_response_cancelled_from_elsewhere_comes_back_whole(replicas):
    here, there = replicas
    running = Running(here, "responses", store=False)
    cancelled = there.openai().responses.cancel(running.entry()["id"])
    assert (cancelled.status, cancelled.output_text) == ("cancelled", running.answer.result().text)


def test_a_cancel_reaches_a_retry_on_another_replica_and_spares_a_later_request(replicas):
    here, there = replicas
    first, retry = (Running(server, name="retried") for server in replicas)
    first.entry()
    retry.entry()
    assert first.cancel().stop == "cancelled"
    later = [Running(server, name="retried", max_tokens=50) for server in (here, there)]
    assert retry.answer.result().stop == "cancelled"
    assert [running.answer.result().tokens for running in later] == [50, 50]


def test_a_post_that_cannot_be_read_is_logged_and_cancels_go_on(replicas, valkey):
    here, there = replicas
    running = Running(here)
    running.entry()
    with redis.Redis("127.0.0.1", valkey.port) as store:
        store.hset("turnstile:cancels", "cancel_garbled", "not JSON")
        eventually(lambda: "JSONDecodeError" in here.log)
        assert running.cancel(there).stop == "cancelled"
        store.hdel("turnstile:cancels", "cancel_garbled")


def test_with_the_store_down_only_what_needs_it_fails_and_then_it_recovers(replicas, valkey, stream):
    server = replicas[0]
    conversation = new_conversation(server)
    running = Running(server, conversation=conversation, stream=stream)
    running.entry()
    valkey.process.send_signal(signal.SIGSTOP)
    try:
        refused = post(server, "chat", say(), conversation=conversation)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert ask(server, "chat", say("A", END)).text == "A"
        assert ask(server, "responses", say("A", END), store=False).text == "A"
        assert server.http.get("/ready").status_code == 200
        server.http.post(f"/v1/requests/{running.name}/cancel").raise_for_status()
        if stream:
            lost = running.answer.result()
            assert (lost.finish, "store is unavailable" in lost.error["message"]) == (None, True)
        else:
            assert "store is unavailable" in str(running.answer.exception())
    finally:
        valkey.process.send_signal(signal.SIGCONT)
    eventually(lambda: post(server, "chat", say(END), conversation=conversation).is_success)
    assert server.metric("turnstile_store_errors_total") > 0


def test_a_turn_that_an_outage_keeps_out_of_its_trajectory_fails_and_is_counted(replicas, valkey):
    running = Running(trajectory := Trajectory(replicas[0]), stream=True)
    running.entry()
    valkey.process.send_signal(signal.SIGSTOP)
    try:
        assert post(trajectory, "chat", say()).status_code == 503
        replicas[0].http.post(f"/v1/requests/{running.name}/cancel").raise_for_status()
        assert (running.answer.result().finish, bool(running.answer.result().error)) == (None, True)
    finally:
        valkey.process.send_signal(signal.SIGCONT)
    eventually(lambda: post(trajectory, "chat", say(END)).is_success)
    eventually(lambda: trajectory.read()["running_turns"] == 0)
    read = trajectory.read()
    # A write that got no answer may have landed after all.
    assert (read["lost_turns"], len(read["rollouts"])) in ((1, 1), (0, 2))


def test_after_kill_9_every_acknowledged_turn_is_there_and_no_half_turn(replicas):
    doomed, survivor = replicas
    background = post(doomed, "responses", say(step_ms=5), background=True, max_tokens=ENDLESS).json()["id"]
    acknowledged = {new_conversation(doomed): [] for _ in range(4)}
    locked = new_conversation(doomed)
    Running(doomed, conversation=locked, step_ms=5).entry()

    def talk(conversation):
        with suppress(httpx.TransportError):
            for turn in range(1000):
                ask(
                    doomed,
                    "chat",
                    say("A", END),
                    messages=[user(str(turn))],
                    conversation=conversation,
                    stream=True,
                )
                acknowledged[conversation] += [str(turn), "A"]

    with ThreadPoolExecutor(4) as clients:
        talking = [clients.submit(talk, conversation) for conversation in acknowledged]
        eventually(lambda: all(len(said) > 10 for said in acknowledged.values()))
        doomed.kill()
        for client in talking:
            client.result()

    client = survivor.openai()
    for conversation, said in {**acknowledged, locked: []}.items():
        stored = [item.content[0].text for item in client.conversations.items.list(conversation, order="asc")]
        assert stored in (said, [*said, str(len(said) // 2), "A"])
    eventually(lambda: post(survivor, "chat", say(END), conversation=locked).is_success)
    eventually(lambda: client.responses.retrieve(background).status == "failed")
    with client.responses.stream(response_id=background) as stream:
        events = list(stream)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, events[-1].response.output_text) == ("response.failed", text)
    assert text
    assert_conforms(*events_of(survivor.http.get(f"/v1/responses/{background}?stream=true").text)[-4:])
