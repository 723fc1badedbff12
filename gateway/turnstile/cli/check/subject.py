"""The server that is being checked: what is known of it, and how to ask its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from math import inf
from time import monotonic
from typing import Any

from turnstile.cli.check.client import Client
from turnstile.cli.check.replies import SeenReply
from turnstile.cli.errors import Refused
from turnstile.stops.endings import Cause

_STORY = "Write a very long story about a lighthouse keeper."
_QUESTION_TOKENS = 48
"""Enough for any of our short chats, beyond what the template adds to all of them."""


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def assistant(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}


@dataclass(eq=False)
class Subject:
    client: Client
    model: str
    context: int
    profile: Mapping[str, Any] | None = None
    """None if Turnstile does not answer."""
    has_store: bool = True
    has_metrics: bool = True
    deadline: float = inf
    """When the check that is running has to end."""

    # What the replies so far have shown.
    overhead: int = 0
    """The tokens in the shortest prompt. They are many if the template adds a long system message."""
    latency: float = 0
    """How long a reply of one token takes."""
    pace: float = 1
    """In tokens a second. It errs low, because it includes the wait for the first token."""
    thinking: int = 0
    """How many tokens to allow for a thought before the answer."""
    brevity: Mapping[str, Any] = field(default_factory=dict)
    """The fields that ask this model to think less."""
    takes_min_tokens: bool = True

    @property
    def left(self) -> float:
        return max(self.deadline - monotonic(), 0)

    @property
    def room(self) -> int:
        """The most tokens that a reply to a short chat can have."""
        return max(self.context - self.overhead - _QUESTION_TOKENS, 1)

    def start(self, messages: Sequence[Mapping[str, str]], tokens: int, **fields: Any) -> SeenReply:
        """Start a chat. Its `max_time` frees the engine even if we are killed and a proxy hides that."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": min(tokens, self.room),
            "max_time": self.left + 5,
            "temperature": 0,
            "seed": 0,
            "stream": True,
            "return_token_ids": True,
            # Under `keep` or `sampled` a chat would otherwise leave a note, which no route can delete.
            "store": False,
            "history": {"strict": False},
            **fields,
        }
        return self.client.chat(
            body | ({"stream_options": {"include_usage": True}} if body["stream"] else {})
        )

    async def ask(self, messages: Sequence[Mapping[str, str]], tokens: int, **fields: Any) -> SeenReply:
        reply = self.start(messages, tokens, **fields)
        # Stock vLLM ignores `max_time`, so we enforce it here too.
        if not await reply.ends(fields["max_time"] + 2 + self.latency if "max_time" in fields else None):
            await reply.hang_up()
        self.time(reply)
        return reply

    def time(self, reply: SeenReply) -> None:
        """Update `latency` and `pace`."""
        if reply.pieces:
            # Keep the best values, since the very first request may have waited for a kernel to compile.
            self.latency = min(self.latency, reply.pieces[0].at - reply.sent_at)
            self.pace = max(self.pace, reply.tokens / (reply.pieces[-1].at - reply.sent_at))

    async def ping(self) -> None:
        """Returns once the engine has made a token."""
        while True:
            reply = await self.ask([user("Hi")], 1, stream=False)
            if reply.stop_reason != Cause.DEADLINE:  # The operator's `max_time` can end it in the queue.
                break
        self.overhead, self.latency = int(reply.usage["prompt_tokens"]), monotonic() - reply.sent_at

    async def start_long(self, tokens: int, wait: float, **fields: Any) -> SeenReply:
        """Start a reply that neither the model nor a default stop can end.

        Waits up to `wait` seconds for its first token.
        """
        tokens = min(tokens, self.room)
        held = {"min_tokens": tokens} if self.takes_min_tokens else {}
        reply = self.start([user(_STORY)], tokens, ignore_eos=True, **held, **fields)
        try:
            await reply.begins(wait)
        except Refused as refusal:
            if not (held and refusal.status == HTTPStatus.BAD_REQUEST):
                raise
            self.takes_min_tokens = False  # The server's `max_new_tokens` may be below our `min_tokens`.
            return await self.start_long(tokens, wait, **fields)
        return reply
