"""What another replica sees of a turn that is being kept, or cancelled through its conversation."""

import pytest

from tests.unit.inflight.world import END, OWNER, WORD, Request
from turnstile.api.options import take_options
from turnstile.apis import Api
from turnstile.errors import Unavailable
from turnstile.inflight.cancels import NothingToCancel
from turnstile.sessions.session import Storage
from turnstile.settings import Settings


def pass_time(world, seconds):
    for _ in range(round(seconds * 10)):
        world.wait(0.1)


@pytest.mark.parametrize(
    ("asked", "stores", "keep"), [(None, True, True), ("discard", True, False), (None, False, False)]
)
def test_the_setting_keeps_stored_turns_unless_the_request_says_otherwise(world, asked, stores, keep):
    world.gateway.settings = Settings(on_disconnect="keep")
    body = {"input": "Hi", "store": stores, "on_disconnect": asked}
    assert take_options(body, Api.RESPONSES, world.gateway, guarded=True).storage.keep is keep


def test_whoever_needs_a_kept_turn_waits_for_as_long_as_its_commit_takes(world):
    conversation, there = world.conversation(), world.replica()
    kept = Request(world, storage=Storage(conversation, store=True, keep=True)).admit().say(WORD)
    world.store.holding = True
    world.do(kept.left.set)
    commit = next(write for write in world.store.writes if any("turn:1" in one.put for one in write[0]))
    world.store.writes.remove(commit)
    world.store.holding = False
    while world.store.writes:
        world.start(world.store.land())

    following = Request(world, storage=Storage(conversation), gateway=there).admit()
    listing = world.start(there.sessions.conversations.wait_for_kept_turn(OWNER, conversation))
    response = world.start(there.sessions.responses.get(OWNER, kept.question))
    fork = world.start(there.sessions.conversations.fork(OWNER, conversation, None))
    pass_time(world, 5)
    assert (following.status, listing.done(), response.done()) == (None, False, False)

    world.store.writes.append(commit)
    world.start(world.store.land())
    pass_time(world, 0.2)
    assert (following.say(END).status, listing.done(), response.result()["text"]) == (200, True, "a")
    assert world.texts(conversation)[:3] == [kept.question, "a", following.question]
    assert world.texts(fork.result().id) == [kept.question, "a"]


def test_a_turn_that_would_be_kept_but_has_its_client_is_still_a_conflict(world):
    storage = Storage(world.conversation(), keep=True)
    first, second = (Request(world, storage=storage).admit() for _ in range(2))
    pass_time(world, 3)
    assert (second.status, first.say(END).status) == (409, 200)


def cancel(world, conversation, seconds):
    gateway = world.gateway
    asked = world.start(gateway.cancels.cancel_conversation(gateway.sessions, OWNER, conversation))
    pass_time(world, seconds)
    return asked.result()


def test_a_cancel_by_conversation_hits_only_the_turn_that_has_its_lock(world):
    conversation, there = world.conversation(), world.replica()
    running = Request(world, storage=Storage(conversation), gateway=there).admit().say(WORD)
    namesake = Request(world, name=conversation, gateway=there).admit()
    assert cancel(world, conversation, 0.5) == running.question
    following = Request(world, storage=Storage(conversation), gateway=there).admit()
    pass_time(world, 0.5)
    assert {one.say(END).turn.choices[0].ending.cause for one in (following, namesake)} == {"end_of_turn"}
    with pytest.raises(NothingToCancel):
        cancel(world, conversation, 0)


def test_a_lock_whose_holder_does_not_answer_is_not_called_idle(world):
    conversation = world.conversation()
    lock = world.run(world.gateway.sessions.conversations.lock(OWNER, conversation))
    with pytest.raises(Unavailable, match="does not answer"):
        cancel(world, conversation, 4)
    world.run(lock.give_up())
