"""A client that resends its transcript, and as much of the gateway as stands between it and the history."""

import asyncio
import json

from tokenizers.decoders import DecodeStream

from tests.unit.history.models import decode, encode, id_of, tokenizer
from turnstile.history.notes import note_of
from turnstile.history.policy import Policy, StopWords, Tokens
from turnstile.history.prompt import Memory, build, repair
from turnstile.history.transcript import reply_keys
from turnstile.stops.matcher import Plan
from turnstile.stops.reply import Reply
from turnstile.stops.spec import Stops

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def calling(city="Oslo", call_id="call12345"):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {**assistant(None), "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def result(text, call_id="call12345"):
    return {"role": "tool", "tool_call_id": call_id, "name": "weather", "content": text}


def sampling(*pieces):
    """The ids of a model that samples these pieces one after another."""
    return [token for piece in pieces for token in encode(piece)]


class Template:
    def __init__(self, model, **arguments):
        self.continues = arguments.get("continue_final_message", False)
        self.fingerprint = repr(arguments.get("tools"))
        self._model = model
        self._arguments = arguments

    async def render(self, messages):
        return self._model.try_render(messages, **self._arguments)

    async def encode(self, text):
        return encode(text)


class Notes:
    def __init__(self):
        self.notes = {}
        self.tokens = {}

    async def find(self, keys):
        return {key: self.notes[key] for key in keys if key in self.notes}

    async def ids(self, key):
        return self.tokens.get(key)


class Chat:
    def __init__(self, model, stop_words="template", tokens="canonical", messages=(), **arguments):
        self.model = model
        self.policy = Policy(StopWords(stop_words), Tokens(tokens))
        self.messages = list(messages)
        self.arguments = arguments
        self.notes = Notes()

    def ask(self, *messages, window=None, **arguments):
        """Send the transcript with these new messages, and return the ids that the model gets."""
        self.messages += messages
        arguments, profile = self.arguments | arguments, self.model.profile
        template = Template(self.model, **arguments)
        self._memory = Memory(self.notes, "owner", template.fingerprint) if self.policy.needs_notes else None
        self._transcript, self.repaired = repair(self.messages, profile)
        self.prompt = asyncio.run(
            build(self._transcript, self.policy, profile, template, self._memory, window)
        )
        self.ids = self.prompt.ids or encode(
            self.prompt.text or self.model.render(self.prompt.messages, **arguments)
        )
        return self.ids

    @property
    def text(self):
        return decode(self.ids)

    def answer(self, tokens, *, stop=(), stop_ids=(), include=False, shows_special=False, parsed=None):
        """The model samples `tokens`. `parsed` is the message, if a parser makes more of them than text."""
        profile, stream = self.model.profile, DecodeStream(skip_special_tokens=not shows_special)
        stops = Stops(tuple(stop), ids=tuple(map(id_of, stop_ids)), include=include)
        reply = Reply(
            Plan(stops, profile.end, self.model.vocabulary),
            lambda token: stream.step(tokenizer().backend_tokenizer, token) or "",
            shows_special=shows_special,
        )
        reply.advance(tokens)
        message = parsed or assistant(reply.release(final=True))
        if self._memory:
            *_, key = reply_keys("owner", [*self._transcript, *repair([message], profile)[0]])
            fingerprint = self._memory.fingerprint if self.policy.tokens is Tokens.SAMPLED else None
            self.notes.notes[key] = note_of(
                reply, message["content"] or "", len(self.ids), profile, fingerprint, self.prompt.dropped
            )
            self.notes.tokens[key] = [*self.ids, *reply.tokens]
        if self.messages[-1]["role"] == "assistant":
            message = assistant(self.messages.pop()["content"] + message["content"])
        self.messages.append(message)
        return message["content"]
