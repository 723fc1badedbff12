"""Turns, driven through every order in which things can happen to them."""

import logging
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from prometheus_client import REGISTRY

from tests.unit.inflight.world import END, HALF_A_STOP, OWNER, REST_OF_IT, WORD, Request, World
from turnstile.errors import NotFound
from turnstile.sessions.codec import folder_of
from turnstile.sessions.session import Storage
from turnstile.stops.endings import ABORTS, Cause

KINDS = [
    "plain",
    "two choices",
    "conversation",
    "response",
    "background",
    "background conversation",
    "prefill",
    "kept conversation",
    "kept response",
]
STEPS = [[WORD], [WORD, HALF_A_STOP], [HALF_A_STOP, REST_OF_IT, WORD], [WORD, END]]
which = st.integers(0, 3)


def counted(name):
    return Counter({cause: REGISTRY.get_sample_value(name, {"cause": cause}) or 0 for cause in Cause})


class Complaints(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.records = []
        self.emit = self.records.append


class Turns(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = TemporaryDirectory()
        self.world = World(Path(self.folder.name))
        self.conversation = self.world.conversation()
        self.world.store.holding = True
        self.requests, self.others, self.endings = [], [], {}
        self.left_while_loading, self.left_while_committing, self.unreleased = set(), set(), set()
        self.before = counted("turnstile_endings_total"), counted("turnstile_aborts_total")
        self.complaints = Complaints()
        logging.getLogger("turnstile").addHandler(self.complaints)

    def live(self):
        return [request for request in self.requests if request.turn in self.world.gateway.inflight]

    def pick(self, index):
        return self.live()[index % len(self.live())]

    def running(self, index):
        choices = list(self.world.engine.running.items())
        return choices[index % len(choices)]

    @initialize(kind=st.sampled_from(KINDS), ready=st.booleans())
    def first(self, kind, ready):
        self.arrive(kind, ready)

    @precondition(lambda self: len(self.live()) < 3 and not self.world.gateway.inflight.draining)
    @rule(kind=st.sampled_from(KINDS), ready=st.booleans())
    def arrive(self, kind, ready):
        """A `ready` request goes straight to the engine, so that even short runs reach the commit."""
        storage = Storage(
            conversation=self.conversation if "conversation" in kind or kind == "prefill" else None,
            store="response" in kind or "background" in kind,
            background="background" in kind,
            read_only=kind == "prefill",
            keep="kept" in kind,
        )
        request = Request(self.world, n=1 + (kind == "two choices"), storage=storage, max_time=100)
        self.requests.append(request)
        if ready:
            while self.world.store.writes:
                self.write_lands()
            request.admit()

    @precondition(live)
    @rule(index=which)
    def admit(self, index):
        request = self.pick(index)
        self.world.do((request.sent if request.rendered.is_set() else request.rendered).set)

    @precondition(lambda self: self.world.engine.running)
    @rule(index=which, tokens=st.sampled_from(STEPS))
    def tokens(self, index, tokens):
        choice, request = self.running(index)
        self.world.do(request.step, choice, tokens)

    @precondition(lambda self: self.world.engine.running)
    @rule(index=which, cause=st.sampled_from([Cause.LENGTH, Cause.ABORT, Cause.ERROR]))
    def engine_ends_it(self, index, cause):
        choice, request = self.running(index)
        self.world.do(request.step, choice, [], cause)

    @precondition(live)
    @rule(index=which)
    def cancel(self, index):
        self.others.append(
            self.world.start(self.world.gateway.cancels.cancel(OWNER, self.pick(index).question))
        )

    @precondition(live)
    @rule(index=which)
    def hang_up(self, index):
        request = self.pick(index)
        if request.turn.choices and not request.turn.unfinished:
            self.left_while_committing.add(request)
        if request.turn.id is None:
            self.left_while_loading.add(request)
        self.world.do(request.left.set)

    @rule(seconds=st.sampled_from([1, 60]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @precondition(lambda self: self.world.store.writes)
    @rule()
    def write_lands(self):
        self.world.start(self.world.store.land()).result()

    @precondition(lambda self: self.world.store.writes)
    @rule()
    def write_fails(self):
        changes = self.world.do(self.world.store.fail)
        if len(changes) == 1 and changes[0].clear:  # A lease that cannot be given up is left to expire.
            self.unreleased.add(changes[0].folder)

    @precondition(lambda self: self.live() and not self.world.gateway.inflight.draining)
    @rule(seconds=st.sampled_from([0, 30]))
    def shut_down(self, seconds):
        self.others.append(self.world.start(self.world.gateway.inflight.drain(seconds, 30)))

    @invariant()
    def an_ending_never_changes_and_frees_the_engine(self):
        for request in self.requests:
            for choice in request.turn.choices:
                assert (choice.ending is None) == (choice in self.world.engine.running)
                assert (
                    choice.ending is None or self.endings.setdefault(choice, choice.ending) is choice.ending
                )
                assert choice.ending or not (request.turn.aborted and choice.admitted)

    def teardown(self):
        try:
            self.run_out()
            self.check_counts()
            self.check_the_store()
        finally:
            logging.getLogger("turnstile").removeHandler(self.complaints)
            left = self.world.close()
            self.folder.cleanup()
        assert (left, self.complaints.records) == (set(), [])

    def run_out(self):
        """No more tokens come, so whatever still runs is ended by its deadline."""
        for request in self.requests:
            request.admit()
        for _ in range(8):
            self.world.wait(100)
            while self.world.store.writes:
                self.write_lands()
        for task in (*self.others, *(request.task for request in self.requests)):
            task.result()
        assert (self.live(), self.world.engine.running) == ([], {})

    def check_counts(self):
        endings, aborts = Counter(), Counter()
        for request in self.requests:
            causes = [choice.ending.cause for choice in request.turn.choices]
            if not causes and request.turn.client_gone:
                causes = [request.turn.aborted]
            endings.update(causes)
            aborts.update(set(causes) & ABORTS)
        assert counted("turnstile_endings_total") - self.before[0] == endings
        assert counted("turnstile_aborts_total") - self.before[1] == aborts

    def check_the_store(self):
        world, sessions = self.world, self.world.gateway.sessions
        world.store.holding = False
        texts, items = world.texts(self.conversation), world.items(self.conversation)
        history = dict(zip(texts[::2], zip(texts[1::2], items[1::2], strict=True), strict=True))
        assert len(texts) == 2 * len(history)
        folders = [folder_of("conversation", OWNER, self.conversation)]
        for request in self.requests:
            storage, response, told = request.turn.options.storage, None, request.text
            folders.append(sessions.responses.folder(OWNER, request.question))
            with suppress(NotFound):
                response = world.finish(sessions.responses.get(OWNER, request.question))
            if storage.background and request.status == 200:
                told = response.get("text")  # Its client learns the outcome by polling.
                assert response == request.turn.response or told is None
            assert request.status or request.left.is_set()
            if storage.keep and request.left.is_set() and request.turn.choices and not request.turn.refusal:
                told = request.turn.response["text"]  # Its client has gone, but this is what it was sent.
            assert not (storage.keep and request.turn.client_gone)
            if told is None and request.left.is_set() and request in self.left_while_committing:
                continue  # It was told nothing, and the write may have landed or not.
            if request in self.left_while_loading and request.turn.aborted is not Cause.DISCONNECT:
                continue  # Likewise: it was already cut, so its commit began before the hang-up was seen.
            assert (response or {}).get("text") == (told if storage.store else None)
            text, item = history.get(request.question, (None, None))
            assert text == (told if storage.conversation and not storage.read_only else None)
            if item:
                whole = request.turn.choices[0].ending.cause in (Cause.END_OF_TURN, Cause.STOP)
                assert item["status"] == ("completed" if whole else "incomplete")
        leases = [
            (f"lease:{folder}", "holder") for folder in folders if f"lease:{folder}" not in self.unreleased
        ]
        assert not any(world.run(world.store.read(leases)))


TestTurns = Turns.TestCase
# Shrinking would take minutes, and thirty steps can be read as they are.
TestTurns.settings = settings(max_examples=250, stateful_step_count=30, phases=[Phase.generate])
