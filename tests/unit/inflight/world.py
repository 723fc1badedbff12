"""A gateway on a real SQLite store, with an engine in memory and a clock that moves only when told to."""

import asyncio
from collections import deque
from contextlib import suppress
from uuid import uuid4

from turnstile.api.connection import Connection
from turnstile.apis import Api
from turnstile.errors import Refusal, Unavailable
from turnstile.gateway import Gateway
from turnstile.history.profile import Profile
from turnstile.inflight.engine import Choice, NoEngine
from turnstile.inflight.options import Options
from turnstile.inflight.turn import Turn
from turnstile.model import Model
from turnstile.sessions.entries import items_of
from turnstile.sessions.items import from_messages, to_messages
from turnstile.sessions.stores import open_store
from turnstile.settings import Settings
from turnstile.stops.matcher import Plan
from turnstile.stops.reply import Reply
from turnstile.stops.spec import EndOfTurn, Stops
from turnstile.vocabulary import Vocabulary

OWNER = "owner"
TEXTS = ["<end>", "a", "#", "!"]
END, WORD, HALF_A_STOP, REST_OF_IT = range(4)
PLAN = Plan(Stops(texts=("#!",)), EndOfTurn(frozenset({END})), Vocabulary(len(TEXTS)))


class Loop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


class Engine(NoEngine):
    def __init__(self):
        self.running = {}

    def abort(self, choices, cause):
        for choice in choices:
            assert choice.admitted
            self.running.pop(choice).over[choice].set()


class HeldStore:
    """Reads go through. If `holding`, each write waits until the test lets it `land` or `fail`."""

    def __init__(self, store):
        self.holding, self.writes, self.busy = False, deque(), 0
        self._store = store
        self.close = store.close

    async def _run(self, work):
        self.busy += 1
        try:
            return await work
        finally:
            self.busy -= 1

    async def read(self, places):
        return await self._run(self._store.read(places))

    async def read_folder(self, folder):
        return await self._run(self._store.read_folder(folder))

    async def write(self, changes, expect=None):
        if not self.holding:
            return await self._run(self._store.write(changes, expect))
        answer = asyncio.get_running_loop().create_future()
        self.writes.append((changes, expect, answer))
        return await answer

    async def land(self):
        """Make the oldest held write, even if its task has been cancelled, as SQLite's thread would."""
        changes, expect, answer = self.writes.popleft()
        result = await self._run(self._store.write(changes, expect))
        if not answer.done():
            answer.set_result(result)

    def fail(self):
        changes, _, answer = self.writes.popleft()
        if not answer.done():
            answer.set_exception(Unavailable("The store is down."))
        return changes


class World:
    def __init__(self, folder):
        self.loop, self.engine, self.gateways = Loop(), Engine(), []
        self.store = HeldStore(self.run(open_store(f"sqlite:///{folder}/store.db")))
        self.gateway = self.replica()

    def replica(self):
        model = Model(["model"], "model", PLAN.vocabulary, Profile())
        # Leases are renewed by our clock but expire by the real one, so make them too long for either.
        settings = Settings(lock_time=1e9, stall_time=1e9)
        self.gateways.append(self.do(Gateway, settings, model, self.store, keyed=False, engine=self.engine))
        return self.gateways[-1]

    def run(self, work):
        return self.loop.run_until_complete(work)

    def do(self, function, *args, **kwargs):
        """Call `function` on the loop, and run until every task is waiting for the test."""

        async def call():
            return function(*args, **kwargs)

        result = self.run(call())
        while self.loop._ready or self.store.busy:
            self.run(asyncio.sleep(0))
        return result

    def start(self, work):
        return self.do(asyncio.ensure_future, work)

    def wait(self, seconds):
        self.loop.now += seconds
        self.do(lambda: None)

    def finish(self, work):
        """Run `work` to its end, letting as much time pass as it needs."""
        task = self.start(work)
        while not task.done():
            self.wait(1)
        return task.result()

    def conversation(self):
        return self.run(self.gateway.sessions.conversations.create(OWNER, {}, [])).id

    def items(self, conversation):
        return items_of(self.run(self.gateway.sessions.conversations.load(OWNER, conversation)).entries)

    def texts(self, conversation):
        return [message["content"] for message in to_messages(self.items(conversation))]

    def close(self):
        """Returns the tasks that closing the gateways has left running."""
        for gateway in self.gateways:
            self.run(gateway._tasks.close())
        self.run(self.gateway.close())
        self.do(lambda: None)
        left = asyncio.all_tasks(self.loop)
        self.loop.close()
        return left


class Request:
    """A client, and the part that vLLM plays in serving it. It waits for the test at every step."""

    def __init__(self, world, *, n=1, name=None, gateway=None, **options):
        self.world, self.n, self.question = world, n, uuid4().hex
        self.turn = Turn(Api.RESPONSES, OWNER, Options(**options), name or self.question)
        self.rendered, self.sent, self.left = (asyncio.Event() for _ in range(3))
        self.over = {}
        self.status = self.text = None
        """What the client was told."""
        self.task = world.start(self._serve(gateway or world.gateway))

    def admit(self):
        self.world.do(self.rendered.set)
        self.world.do(self.sent.set)
        return self

    def step(self, choice, tokens, ended=None):
        self.turn.advance(choice, tokens, ended)
        if choice.ending:
            self.world.engine.running.pop(choice).over[choice].set()

    def say(self, *tokens):
        self.world.do(self.step, self.turn.choices[0], tokens)
        return self

    async def _serve(self, gateway):
        async def receive():
            await self.left.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if not self.left.is_set():
                self.status = message.get("status", self.status)
                self.text = message.get("body")

        connection = Connection(gateway, self.turn, {}, receive, send)
        try:
            async with gateway.serving(self.turn), connection.watched():
                # As vLLM's `with_cancellation` does.
                racing = [
                    asyncio.create_task(work) for work in (self._answer(connection), connection.receive())
                ]
                done, pending = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
                for task in pending:
                    task.cancel()
                done.pop().result()
        except Refusal as refusal:
            self.status = refusal.status

    async def _answer(self, connection):
        turn, status, text = self.turn, 200, None
        turn.begin(self.question, {"id": self.question, "status": "in_progress"})
        try:
            if turn.session:
                await turn.session.reserve(self.question)
                turn.session.take(
                    from_messages([{"role": "user", "content": self.question}]), "", continues=False
                )
            if turn.options.storage.background:
                announced = asyncio.Event()
                turn.detach(self._in_background(announced))
                await announced.wait()
                status = turn.refusal.status if turn.refusal else 200
            else:
                text = await self._generate()
        except Refusal as refusal:
            status = refusal.status
        await connection.send({"type": "http.response.start", "status": status, "headers": []})
        await connection.send({"type": "http.response.body", "body": text})

    async def _in_background(self, announced):
        running = await self.turn.announce()
        announced.set()
        with suppress(Refusal):
            if running:
                await self._generate()

    async def _generate(self):
        await self.rendered.wait()
        async with self.turn.admit() as add:
            for index in range(self.n):
                choice = Choice(index, [WORD], Reply(PLAN, TEXTS.__getitem__), "", "")
                self.world.engine.running[choice], self.over[choice] = self, asyncio.Event()
                add(choice)
            await self.sent.wait()
        for over in self.over.values():
            await over.wait()
        for choice in self.turn.choices:
            text = choice.reply.release(final=True)
            response = {"id": self.question, "status": "over", "text": text}
            await self.turn.commit(choice, [{"role": "assistant", "content": text}], None, response)
        return text
