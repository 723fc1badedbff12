"""Taking stored turns without an engine, and watching what that does to the store."""

from collections import Counter
from uuid import uuid4

from turnstile.history.messages import text_of
from turnstile.history.notes import Note, Sample
from turnstile.sessions.items import from_messages, to_messages
from turnstile.sessions.session import Session, Storage
from turnstile.stops.reply import Prefix

OWNER = "owner"


def ids_of(text):
    """One id for each byte, so that the store can be searched for the ids of a text."""
    return list(text.encode())


def note_of(ids):
    return Note(None, Sample("fingerprint", Prefix(len(ids)), Prefix(len(ids)), None))


class Turn:
    """A turn whose prompt is the `instructions` and then the history's texts. Its key hashes those texts."""

    def __init__(self, sessions, storage, question, instructions=""):
        self.session = Session(sessions, OWNER, storage)
        self.id = f"resp_{uuid4().hex}"
        self.question, self.instructions = question, instructions
        self.found = None
        """The ids of the turn before, as the notebook gave them."""

    async def begin(self):
        await self.session.open()
        self.history = [text_of(message) for message in to_messages(self.session.history)]
        self.session.take(from_messages([{"role": "user", "content": self.question}]), "", continues=False)
        if self.session.storage.background:
            await self.session.announce({"id": self.id, "status": "queued"})
        if self.history and await self.session.notebook.find([key := str(hash(tuple(self.history)))]):
            self.found = await self.session.notebook.ids(key)
        return self

    async def end(self, reply="Yes."):
        texts = [*self.history, self.question, reply]
        self.ids = ids_of(self.instructions + "".join(texts))
        noted = str(hash(tuple(texts))), note_of(self.ids), self.ids
        outputs = from_messages([{"role": "assistant", "content": reply}])
        try:
            await self.session.commit(
                outputs, noted, {"id": self.id, "status": "completed", "output": outputs}
            )
        finally:
            await self.session.close()
        return self


async def take(sessions, storage, question, instructions=""):
    return await (await Turn(sessions, storage, question, instructions).begin()).end()


def after(turn):
    return Storage(previous_response_id=turn and turn.id, store=True)


async def everything(store):
    folders = [folder async for page in store.scan() for folder in page]
    return b"".join([value for folder in folders for value in (await store.read_folder(folder)).values()])


async def holds(store, text):
    """Whether the store holds this text anywhere, as text or as token ids."""
    stored = await everything(store)
    return text.encode() in stored or text.encode("utf-32-le") in stored


class Metered:
    """Counts the `calls`, the `places` and `changes` in them, and the `bytes` that go either way."""

    def __init__(self, store):
        self.store, self.work = store, Counter()

    async def read(self, places):
        values = await self.store.read(places)
        self.work.update(calls=1, places=len(places), bytes=sum(len(value or b"") for value in values))
        return values

    async def read_folder(self, folder):
        values = await self.store.read_folder(folder)
        self.work.update(calls=1, places=len(values), bytes=sum(map(len, values.values())))
        return values

    async def write(self, changes, expect=None):
        size = sum(len(value) for change in changes for value in change.put.values())
        self.work.update(calls=1, changes=len(changes), bytes=size)
        return await self.store.write(changes, expect)
