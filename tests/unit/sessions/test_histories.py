"""Two replicas take overlapping turns and delete at random, checked against a model of what is left."""

import random
from dataclasses import dataclass, field
from uuid import uuid4

import pytest

from tests.unit.sessions.turns import OWNER, Turn, everything
from turnstile.history.messages import text_of
from turnstile.sessions.entries import items_of
from turnstile.sessions.session import Sessions, Storage
from turnstile.settings import Settings

pytestmark = pytest.mark.anyio


@dataclass
class Talk:
    id: str
    turns: list = field(default_factory=list)
    running: bool = False
    deleted: bool = False


@dataclass(eq=False)
class Said:
    """The test's record of a turn. It is on a conversation (`talk`), follows a `parent`, or does neither."""

    turn: Turn
    talk: Talk | None
    parent: "Said | None"
    before: list
    texts: list = field(default_factory=list)
    retrievable: bool = False

    def history(self):
        earlier = self.parent.history() if self.parent else [t for said in self.before for t in said.texts]
        return earlier + (self.texts if self.retrievable else [])


class Trial:
    def __init__(self, store, seed):
        self.random = random.Random(seed)
        sizes = 10**8, self.random.choice([3000, 30_000])
        self.replicas = [Sessions(store, Settings(store_cache_size=size)) for size in sizes]
        self.talks, self.said, self.running, self.gone, self.ids = [], [], [], [], {}

    def any(self, candidates):
        candidates = list(candidates)
        return self.random.choice(candidates) if candidates else None

    def idle_talk(self):
        return self.any(talk for talk in self.talks if not (talk.running or talk.deleted))

    def forget(self, texts, text=None):
        for gone in [text] if text else list(texts):
            texts.remove(gone)
            self.gone.append(gone)

    async def create(self, sessions):
        self.talks.append(Talk((await sessions.conversations.create(OWNER, {}, [])).id))

    async def begin(self, sessions):
        talk = self.idle_talk() if self.random.random() < 0.4 else None
        parent = None if talk else self.any([said for said in self.said if said.retrievable][-4:])
        storage = Storage(talk and talk.id, parent and parent.turn.id, True, self.random.random() < 0.2)
        clock = self.random.choice(["", "", uuid4().hex])
        turn = await Turn(sessions, storage, uuid4().hex, clock).begin()
        self.running.append(said := Said(turn, talk, parent, list(talk.turns) if talk else []))
        assert turn.history == said.history()
        assert turn.found is None or turn.found == self.ids[tuple(turn.history)]
        if talk:
            talk.running = True

    async def end(self, sessions):
        if said := self.any(self.running):
            self.running.remove(said)
            said.texts, said.retrievable = [said.turn.question, uuid4().hex], True
            await said.turn.end(said.texts[1])
            self.ids[*said.turn.history, *said.texts] = said.turn.ids
            self.said.append(said)
            if said.talk:
                said.talk.turns.append(said)
                said.talk.running = False
            if said.talk and said.talk.deleted:
                said.retrievable = False
                self.forget(said.texts)

    async def delete_response(self, sessions):
        if said := self.any(said for said in self.said if said.retrievable and not said.talk):
            await sessions.responses.delete(OWNER, said.turn.id)
            said.retrievable = False
            self.forget(said.texts)

    async def delete_item(self, sessions):
        talk = self.idle_talk()
        if talk and (item := self.any(items_of((await sessions.conversations.load(OWNER, talk.id)).entries))):
            await sessions.conversations.delete_item(OWNER, talk.id, item["id"])
            (said,) = (said for said in talk.turns if text_of(item) in said.texts)
            said.retrievable = False
            self.forget(said.texts, text_of(item))

    async def delete_talk(self, sessions):
        if talk := self.any(talk for talk in self.talks if not talk.deleted):
            await sessions.conversations.delete(OWNER, talk.id)
            talk.deleted = True
            for said in talk.turns:
                said.retrievable = False
                self.forget(said.texts)

    async def update(self, sessions):
        if talk := self.any(talk for talk in self.talks if not talk.deleted):
            await sessions.conversations.update(OWNER, talk.id, {"touched": uuid4().hex})


WEIGHTS = {
    Trial.create: 4,
    Trial.begin: 40,
    Trial.end: 42,
    Trial.delete_response: 5,
    Trial.delete_item: 5,
    Trial.delete_talk: 1,
    Trial.update: 3,
}


@pytest.mark.parametrize("seed", range(3))
async def test_every_history_is_right_and_nothing_deleted_is_left(store, seed):
    trial = Trial(store, seed)
    for step in trial.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=250):
        await step(trial, trial.any(trial.replicas))
    while trial.running:
        await trial.end(None)
    stored = await everything(store)
    assert trial.gone
    assert [
        text for text in trial.gone if text.encode() in stored or text[8:24].encode("utf-32-le") in stored
    ] == []
