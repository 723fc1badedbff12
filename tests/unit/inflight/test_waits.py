"""How long a cancel, a request behind a kept turn and a drain each wait, on a clock that the test moves."""

import httpx
import pytest
from fastapi import FastAPI

from tests.support.apis import user
from tests.unit.inflight.world import END, OWNER, WORD, Request
from turnstile.api.install import install
from turnstile.errors import NotFound, Refusal
from turnstile.gateway import Gateway
from turnstile.sessions.session import Storage


@pytest.fixture
def http(world, monkeypatch):
    """A client of the first replica, whose requests are those of `OWNER`."""
    monkeypatch.setattr("turnstile.sessions.owners.ANONYMOUS", OWNER)
    app = FastAPI()
    install(app)
    app.state.turnstile = world.gateway
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://pod")


def timed(world, work):
    """The seconds that it took, and what it returned or was refused with."""
    began, task = world.loop.now, world.start(work)
    while not task.done():
        assert world.loop.now - began < 60
        world.wait(0.005)
    refusal = task.exception()
    return world.loop.now - began, refusal if isinstance(refusal, Refusal) else task.result()


def about(seconds):
    return pytest.approx(seconds, rel=0.15)


def land_writes(world):
    world.store.holding = False
    while world.store.writes:
        world.start(world.store.land())


def test_an_unknown_id_gets_its_404_after_half_a_second(world, http):
    seconds, response = timed(world, http.post("/v1/requests/unknown/cancel"))
    assert (seconds, response.status_code) == (about(0.5), 404)


def test_with_no_store_a_cancel_reaches_only_its_own_process(world):
    settings, model = world.gateway.settings, world.gateway.model
    here, there = (Gateway(settings, model, None, keyed=False, engine=world.engine) for _ in range(2))
    running = Request(world, name="r", gateway=here).admit().say(WORD)
    seconds, refusal = timed(world, there.cancels.cancel(OWNER, "r"))
    assert (seconds, type(refusal), running.turn.aborted) == (0, NotFound, None)
    timed(world, here.cancels.cancel(OWNER, "r"))
    assert (running.text, running.turn.aborted) == ("a", "cancelled")


def test_a_cancel_by_conversation_waits_two_seconds_for_the_turn_to_be_stored(world, http):
    conversation = world.conversation()
    running = Request(world, storage=Storage(conversation)).admit().say(WORD)
    world.store.holding = True
    seconds, response = timed(world, http.post(f"/v1/conversations/{conversation}/cancel"))
    assert (seconds, response.json()["id"]) == (about(2), running.question)
    land_writes(world)


def test_a_conversation_whose_process_does_not_answer_gets_a_503_after_three_seconds(world, http):
    conversation = world.conversation()
    lock = world.run(world.gateway.sessions.conversations.lock(OWNER, conversation))
    seconds, response = timed(world, http.post(f"/v1/conversations/{conversation}/cancel"))
    assert (seconds, response.status_code) == (about(3), 503)
    world.run(lock.give_up())


def test_a_background_response_whose_process_does_not_answer_is_still_running_after_three_seconds(
    world, http, monkeypatch
):
    there = world.replica()
    running = Request(world, storage=Storage(store=True, background=True), gateway=there).admit()
    monkeypatch.setattr(running.turn, "owner", None)  # So its process finds nothing to cancel.
    seconds, response = timed(world, http.post(f"/v1/responses/{running.question}/cancel"))
    assert (seconds, response.json()["status"]) == (about(3), "in_progress")
    running.say(END)


@pytest.mark.parametrize(
    ("method", "path", "body", "wait", "status"),
    [
        ("GET", "/v1/conversations/{conversation}/items", None, 0.25, 200),
        ("POST", "/v1/conversations/{conversation}/fork", {}, 0.25, 200),
        ("GET", "/v1/responses/{response}", None, 2, 404),
        # An edit reads the items, and then takes the lock.
        ("POST", "/v1/conversations/{conversation}/items", {"items": [user("R")]}, 0.25 + 2, 409),
    ],
    ids=["list", "fork", "response", "edit"],
)
def test_a_request_allows_for_a_hang_up_if_the_running_turn_would_be_kept(
    world, http, method, path, body, wait, status
):
    def seconds_behind(*, keep):
        conversation = world.conversation()
        running = Request(world, storage=Storage(conversation, store=True, keep=keep)).admit()
        url = path.format(conversation=conversation, response=running.question)
        seconds, response = timed(world, http.request(method, url, json=body))
        assert (running.say(END).status, response.status_code) == (200, status)
        return seconds

    assert seconds_behind(keep=True) - seconds_behind(keep=False) == about(wait)


def test_a_live_request_can_be_cancelled_during_a_drain(world, http):
    running = Request(world, name="r").admit().say(WORD)
    drain = world.start(world.gateway.inflight.drain(30))
    assert timed(world, http.post("/v1/conversations", json={}))[1].status_code == 503
    assert timed(world, http.post("/v1/requests/r/cancel"))[1].status_code == 200
    assert (running.text, running.turn.aborted, drain.done()) == ("a", "cancelled", True)


def test_with_no_drain_time_a_live_request_is_cut_at_once(world):
    running = Request(world).admit().say(WORD)
    seconds, _ = timed(world, world.gateway.inflight.drain(0))
    assert (seconds, running.text, running.turn.aborted) == (0, "a", "shutdown")


def test_a_drain_gives_a_turn_that_is_being_stored_the_commit_time(world):
    conversation = world.conversation()
    running = Request(world, storage=Storage(conversation)).admit().say(WORD)
    world.store.holding = True
    drain = world.start(world.gateway.inflight.drain(0, 30))
    for _ in range(25):
        world.wait(1)
    assert not drain.done()
    land_writes(world)
    assert (drain.done(), world.texts(conversation)) == (True, [running.question, "a"])
