"""A gateway on a real store, with the test in the place of vLLM and of the model."""

from dataclasses import dataclass
from uuid import uuid4

from tokenizers.decoders import DecodeStream

from tests.unit.history.chats import Template, assistant
from tests.unit.history.models import CHATML, encode, tokenizer
from turnstile.apis import Api
from turnstile.gateway import Gateway
from turnstile.history.policy import Policy, StopWords, Tokens
from turnstile.inflight.engine import Choice
from turnstile.inflight.options import Options
from turnstile.inflight.turn import Turn
from turnstile.model import Model
from turnstile.sessions.trajectories.rollouts import rollouts_of
from turnstile.settings import Settings
from turnstile.stops.endings import Cause
from turnstile.stops.matcher import Plan
from turnstile.stops.reply import Reply
from turnstile.stops.spec import Stops

OWNER = "owner"
STOP = "STOP"


@dataclass
class Said:
    """One choice, as the engine would log it, and the `message` that its client got."""

    id: str
    index: int
    prompt: list
    output: list
    logprobs: list
    message: dict | None = None


class Replica:
    def __init__(self, store, model=CHATML, **settings):
        self.model = model
        served = Model(["model"], "model", model.vocabulary, model.profile)
        self.gateway = Gateway(Settings(**settings), served, store, keyed=False)
        self.trajectories = self.gateway.sessions.trajectories
        self._sampled = 0

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.gateway._tasks.close()

    async def create(self):
        return (await self.trajectories.create(OWNER)).head.id

    async def read(self, trajectory):
        return await self.trajectories.read(OWNER, trajectory)

    async def rollouts(self, trajectory):
        snapshot = await self.read(trajectory)
        assert (snapshot.running, snapshot.lost) == (0, 0)
        return list(rollouts_of(snapshot.tree))

    async def turn(
        self, trajectory, messages, *outputs, parsed=None, tools=None, keep=False, meanwhile=None, forced=()
    ):
        """Take a turn with a choice for each of `outputs`. After sampling, it awaits `meanwhile(turn)`."""
        model, policy = self.model, Policy(StopWords.KEEP if keep else StopWords.TEMPLATE, Tokens.SAMPLED)
        turn = Turn(Api.CHAT, OWNER, Options(policy=policy, trajectory=trajectory))
        async with self.gateway.serving(turn):
            template = Template(model, tools=tools)
            built = await turn.build_prompt(messages, model.profile, template, None, self.gateway.sessions)
            prompt = built.ids or encode(built.text or model.render(built.messages, tools=tools))
            turn.begin(uuid4().hex)
            async with turn.admit() as add:
                for index in range(len(outputs)):
                    add(Choice(index, prompt, self._reply(), "", "", logprobs=[]))
            said = [self._sample(turn, *pair, forced) for pair in zip(turn.choices, outputs, strict=True)]
            if meanwhile:
                await meanwhile(turn)
            for choice, one in zip(turn.choices, said, strict=True):
                turn.advance(choice, [], Cause.LENGTH)
                one.message = parsed or assistant(choice.reply.release(final=True))
                await turn.commit(choice, [one.message])
        return said

    def _reply(self):
        stream = DecodeStream(skip_special_tokens=True)
        plan = Plan(Stops((STOP,)), self.model.profile.end, self.model.vocabulary)
        return Reply(plan, lambda token: stream.step(tokenizer().backend_tokenizer, token) or "")

    def _sample(self, turn, choice, output, forced):
        """No two tokens get the same logprob, and single precision holds each exactly."""
        choice.logprobs += [
            None if at in forced else -(self._sampled + at + 1) / 1024 for at in range(len(output))
        ]
        self._sampled += len(output)
        kept = turn.advance(choice, output)
        return Said(turn.id, choice.index, list(choice.prompt), output[:kept], choice.logprobs[:kept])
