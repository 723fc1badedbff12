"""An abort frees the engine, keeps what was said, and is booked once, to the engine that had the request."""

import random
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.apis import PATHS, ask, ask_later, request_body, user
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.shapes import (
    LOOP_SPAN,
    ROOM,
    SENTENCE,
    SLOPE,
    booked,
    cancel,
    crowded,
    logprobs,
    on,
    preempted,
    reached,
    talking,
    text_of,
)
from tests.support.sockets import raw_request
from tests.support.trajectories import Trajectory, sampled_in

BUDGET = 1500


class Doomed:
    """An endless request that is to end for `cause`. A trajectory records it, as a hang-up gets no reply."""

    def __init__(self, shape, cause, stream, *, seconds=None, **fields):
        self.server, self.cause, self.engine = shape.server, cause, shape.engine
        self.script = say(*SENTENCE, cycle=1, burst=5, slope=SLOPE, step_ms=30)
        self.headers = on(self.engine)
        self._trajectory = Trajectory(self.server)
        self._fields = {"stream": stream, "max_tokens": BUDGET, "loop_guard": False, **fields}
        self._fields |= {"max_time": seconds} if cause == "deadline" else {}
        self._connection = ExitStack()

    def send(self):
        if self.cause == "disconnect":
            path, body = (
                self._trajectory.path + PATHS["chat"],
                request_body("chat", self.script, **self._fields),
            )
            self._connection.enter_context(raw_request(self.server, path, body, headers=self.headers))
        else:
            self._answer = ask_later(
                self._trajectory, "chat", self.script, headers=self.headers, **self._fields
            )

    def abort(self):
        """Ends it, checks that all accounts of it agree, and says how many tokens it had."""
        self._connection.close()
        if self.cause == "cancelled":
            cancel(self.server, self.headers)
        answer = None if self.cause == "disconnect" else self._answer.result()
        (rollout,) = self._trajectory.settled()
        count = len(sampled_in(rollout))
        assert [turn["stop_reason"] for turn in rollout["turns"]] == [self.cause]
        assert sampled_in(rollout) == talking(count)
        assert [value for value in rollout["logprobs"] if value is not None] == logprobs(count)
        if answer:
            assert (answer.text.lstrip(), answer.tokens) == (text_of(talking(count)).lstrip(), count)
            assert (answer.finish, answer.stop) == ("length", self.cause)
        return count

    @contextmanager
    def counted(self):
        before = self.server.metrics()
        yield
        count = len(sampled_in(self._trajectory.rollouts()[0]))

        def grew(name):
            return self.server.metric(name, cause=self.cause) - before(name, cause=self.cause)

        assert eventually(lambda: grew("turnstile_aborts_total")) == 1
        assert grew("turnstile_aborted_generated_tokens_total") == count
        if self.cause != "disconnect":  # vLLM counts no request whose client has left.
            assert booked(self.server, before) == {self.engine: (1, count)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cause", ["disconnect", "cancelled"])
def test_a_running_request(shape, cause, stream):
    doomed = Doomed(shape, cause, stream)
    with shape.sending(doomed.script):
        doomed.send()
    reached(shape.server, doomed.headers, shape.lead)
    with doomed.counted():
        count = doomed.abort()
    assert shape.lead <= count <= shape.server.emitted(doomed.script) < BUDGET


def test_a_request_that_is_running_at_its_deadline(shape):
    doomed = Doomed(shape, "deadline", True, seconds=4)
    with shape.sending(doomed.script):
        doomed.send()
    assert 0 < doomed.abort() <= shape.server.emitted(doomed.script) < BUDGET


@pytest.mark.parametrize(("cause", "stream"), [("disconnect", True), ("cancelled", False)])
def test_a_request_that_is_preempted_at_that_moment(shape, cause, stream):
    doomed = Doomed(shape, cause, stream)
    with crowded(shape.server, shape.engine) as grow, doomed.counted():
        doomed.send()
        preempted(shape.server, doomed.script)
        grow()
        assert doomed.abort() == shape.server.emitted(doomed.script) == preempted(shape.server, doomed.script)


def test_a_request_that_is_preempted_at_its_deadline(shape):
    def late_enough(seconds):
        doomed = Doomed(shape, "deadline", True, seconds=seconds)
        with crowded(shape.server, shape.engine), doomed.counted():
            doomed.send()
            count = doomed.abort()
            out = [event["emitted"] for event in shape.server.events(doomed.script, "preempted")]
            return count in out and shape.server.emitted(doomed.script) == count

    assert any(map(late_enough, [3, 10, 30]))


@pytest.mark.parametrize(
    ("cause", "stream"), [("disconnect", False), ("cancelled", True), ("deadline", False)]
)
def test_a_request_that_is_waiting_at_that_moment(shape, cause, stream):
    too_long = text_of(random.choices(SENTENCE, k=2 * ROOM))
    doomed = Doomed(shape, cause, stream, seconds=1, messages=[user(too_long)])
    with crowded(shape.server, shape.engine), doomed.counted():
        doomed.send()
        if cause != "deadline":
            reached(shape.server, doomed.headers, 0)
        assert doomed.abort() == 0
    ask(shape.server, "chat", say(), max_tokens=1, headers=on(shape.engine))  # It would have run before this.
    assert not shape.server.events(doomed.script, "start")


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop(shape, stream):
    script = say(*SENTENCE, cycle=1, burst=5, step_ms=5)
    answer = shape.ask("chat", script, stream=stream, max_tokens=BUDGET)
    assert (answer.finish, answer.stop) == ("length", "repetition_detected")
    assert (answer.text.lstrip(), answer.tokens) == (text_of(talking(LOOP_SPAN)).lstrip(), LOOP_SPAN)
    assert shape.server.emitted(script) < BUDGET


@pytest.mark.parametrize("shape", ["two engines"], indirect=True)
def test_the_choices_of_one_request_are_each_booked_to_their_own_engine(shape):
    server, before, script = shape.server, shape.server.metrics(), say(step_ms=30)
    headers = {"X-Request-Id": script["tag"]}  # With no rank, vLLM spreads them.
    answer = ask_later(server, "chat", script, n=4, max_tokens=BUDGET, return_token_ids=True, headers=headers)
    eventually(lambda: len(server.events(script, "start")) == 4)
    cancel(server, headers)
    lengths = [len(choice["token_ids"]) for choice in answer.result().events[0]["choices"]]
    had = {0: [], 1: []}
    for start in server.events(script, "start"):
        had[start["engine"]].append(lengths[int(start["request"].partition("_")[0])])
    assert all(had.values())
    assert booked(server, before, 4) == {engine: (len(own), sum(own)) for engine, own in had.items()}
    assert server.emitted(script, 4) < BUDGET
