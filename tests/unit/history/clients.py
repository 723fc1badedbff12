"""A client that resends its transcript to a `Checkpoint`, with the gateway's part in between."""

import asyncio
import json

from tokenizers.decoders import DecodeStream

from tests.unit.history.chats import Notes, assistant
from turnstile.history.notes import note_of
from turnstile.history.policy import Policy, StopWords, Tokens
from turnstile.history.prompt import Memory, build
from turnstile.history.transcript import reply_keys
from turnstile.stops.matcher import Plan
from turnstile.stops.reply import Reply
from turnstile.stops.spec import Stops

POLICIES = [("template", "canonical"), ("keep", "canonical"), ("drop", "canonical"), ("template", "sampled")]


def developer(text):
    return {"role": "developer", "content": text}


def calls(*cities, content=None):
    """A reply with a call for each city, and their results."""
    made, results = [], []
    for city in cities:
        id_, function = f"{city:0>9}"[-9:], {"name": "weather", "arguments": json.dumps({"city": city})}
        made.append({"id": id_, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": id_, "name": "weather", "content": f"Rain in {city}"})
    return {**assistant(content), "tool_calls": made}, *results


class Client:
    """A client, which also serves as the `Template` of its own requests."""

    fingerprint = ""

    def __init__(self, checkpoint, stop_words="template", tokens="canonical", **arguments):
        self.checkpoint = checkpoint
        self.policy = Policy(StopWords(stop_words), Tokens(tokens))
        self.messages = []
        self.continues = arguments.get("continue_final_message", False)
        self._arguments = arguments
        self._memory = Memory(Notes(), "owner", self.fingerprint) if self.policy.needs_notes else None

    async def render(self, messages):
        self.renderings += 1
        return self.checkpoint.render(messages, **self._arguments)

    async def encode(self, text):
        return self.checkpoint.encode(text)

    def stock(self, *more):
        return self.checkpoint.render([*self.messages, *more], **self._arguments)

    def ask(self, *messages):
        """Send the transcript with these new messages, and return the text that the model gets."""
        self.messages += messages
        self.renderings = 0
        self.prompt = asyncio.run(
            build(self.messages, self.policy, self.checkpoint.profile, self, self._memory)
        )
        # vLLM renders the messages even where our text or ids then take the place of its own.
        rendered = self.checkpoint.render(self.prompt.messages, **self._arguments)
        assert rendered is not None, "the template refuses the messages"
        self.ids = self.prompt.ids or self.checkpoint.encode(self.prompt.text or rendered)
        return self.checkpoint.decode(self.ids)

    def answer(self, message, *pieces):
        """The model samples `pieces`, and vLLM's parsers make `message` of them. Returns the reply's ids."""
        checkpoint, profile = self.checkpoint, self.checkpoint.profile
        stream = DecodeStream(skip_special_tokens=True)
        reply = Reply(
            Plan(Stops(), profile.end, checkpoint.vocabulary),
            lambda token: stream.step(checkpoint.tokenizer.backend_tokenizer, token) or "",
        )
        reply.advance([token for piece in pieces for token in checkpoint.encode(piece)])
        self.messages.append(message)
        if self._memory:
            *_, key = reply_keys("owner", self.messages)
            notes = self._memory.notes
            notes.notes[key] = note_of(
                reply, message["content"] or "", len(self.ids), profile, self.fingerprint
            )
            notes.tokens[key] = [*self.ids, *reply.tokens]
        return reply.tokens
