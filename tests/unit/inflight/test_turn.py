"""What the state machine of `test_interleavings` does not reach."""

import pytest

from tests.unit.inflight.world import END, OWNER, PLAN, TEXTS, WORD, Request
from turnstile.errors import NotFound, ServerError
from turnstile.inflight.turn import Api, Choice, Options, Turn, current_turn
from turnstile.sessions.session import Storage
from turnstile.stops.endings import Cause, Ending
from turnstile.stops.reply import Reply

REPLY = [{"role": "assistant", "content": "a"}]


def new_choice():
    return Choice(0, [WORD], Reply(PLAN, TEXTS.__getitem__), "", "")


def test_a_commit_with_no_ending_fails_loudly_and_stores_nothing(world, caplog):
    conversation = world.conversation()
    turn = Turn(Api.CHAT, OWNER, Options(storage=Storage(conversation)))

    async def serve():
        async with world.gateway.serving(turn):
            await turn.commit(new_choice(), REPLY)

    with pytest.raises(ServerError):
        world.run(serve())
    assert ("with no ending" in caplog.text, world.items(conversation)) == (True, [])


def test_a_stored_turn_that_skips_its_commit_is_logged_and_unlocked(world, caplog):
    storage = Storage(world.conversation())

    async def serve():
        async with world.gateway.serving(Turn(Api.CHAT, OWNER, Options(storage=storage))):
            pass

    world.run(serve())
    assert "neither a commit nor an error" in caplog.text
    assert Request(world, storage=storage).admit().say(END).status == 200


def test_a_turn_is_committed_once(world):
    conversation = world.conversation()
    request = Request(world, storage=Storage(conversation)).admit().say(WORD, END)
    with pytest.raises(ServerError):
        world.run(request.turn.commit(request.turn.choices[0], REPLY))
    assert world.texts(conversation) == [request.question, "a"]


def test_a_closed_turn_admits_nothing(world):
    turn = Request(world).admit().say(END).turn
    with pytest.raises(ServerError):
        world.run(turn.admit().__aenter__())


def test_the_released_names_still_take_a_turn_through_its_life(world):
    gateway, conversation = world.gateway, world.conversation()
    turn, choice = Turn(Api.CHAT, OWNER, Options(storage=Storage(conversation))), new_choice()

    async def serve():
        async with gateway.serving(turn):
            assert current_turn.get() is turn
            turn.choices.append(choice)
            gateway.inflight.abort(turn, Cause.CANCELLED)
            gateway.inflight.ended(turn, choice, Ending(turn.aborted))
            await gateway.commit(turn, choice, REPLY)

    world.run(serve())
    assert [item["status"] for item in world.items(conversation)] == ["incomplete"]
    assert (gateway.engine_trouble(), turn.done.is_set(), len(gateway.inflight)) == (None, True, 0)


def test_a_program_that_replaces_cut_ends_the_choices_of_an_aborted_turn_itself(world):
    inflight, request, calls = world.gateway.inflight, Request(world).admit().say(WORD), []

    def cut(turn, cause):
        calls.append((turn, cause, len(turn.unfinished)))
        for choice in turn.unfinished:
            inflight.ended(turn, choice, Ending(cause))
            world.engine.running.pop(choice).over[choice].set()

    inflight.cut = cut
    for cause in (Cause.CANCELLED, Cause.DEADLINE):
        world.do(inflight.abort, request.turn, cause)
    assert (calls, request.text, len(inflight)) == ([(request.turn, Cause.CANCELLED, 1)], "a", 0)


def cancel(world, name):
    """Cancel through the first replica, and give every other replica time to poll."""
    asked = world.start(world.gateway.cancels.cancel(OWNER, name))
    for _ in range(10):
        world.wait(0.1)
    return asked


@pytest.mark.parametrize("also_here", [True, False])
def test_a_cancel_reaches_the_retries_on_every_replica(world, also_here):
    gateways = [world.replica(), world.replica(), *[world.gateway] * also_here]
    requests = [Request(world, name="r", gateway=gateway).admit().say(WORD) for gateway in gateways]
    assert cancel(world, "r").result()["text"] == "a"
    assert [(request.text, request.turn.aborted) for request in requests] == [("a", "cancelled")] * len(
        gateways
    )


def test_a_cancel_that_found_its_turn_spares_the_next_use_of_the_id(world):
    Request(world, name="r").admit()
    world.start(world.gateway.cancels.cancel(OWNER, "r")).result()
    later = [
        Request(world, name="r", gateway=gateway).admit() for gateway in (world.gateway, world.replica())
    ]
    for _ in range(10):
        world.wait(0.1)
    assert [request.say(WORD, END).turn.choices[0].ending.cause for request in later] == ["end_of_turn"] * 2


def test_the_listener_outlives_a_fault_of_its_own(world, caplog, monkeypatch):
    request = Request(world, name="r", gateway=world.replica()).admit()
    with monkeypatch.context() as patched:
        patched.setattr(world.store, "read_folder", None)
        world.wait(0.1)
    assert "Cancels.listen failed" in caplog.text
    world.wait(1)
    cancel(world, "r").result()
    assert request.turn.aborted == "cancelled"


def test_a_spawned_task_that_raises_is_logged(world, caplog):
    async def faulty():
        raise NotFound("thing")

    world.do(world.gateway.spawn, faulty())
    assert ("faulty" in caplog.text, "no such thing" in caplog.text) == (True, True)
