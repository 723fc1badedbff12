"""The interfaces through which this package uses a chat template and its tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol
from uuid import uuid4

from turnstile.history.messages import Message

TAG = f"T{uuid4().hex}"
"""Marks a place in a message, to find it again in the rendering. No caller can know it."""


class Template(Protocol):
    """A template bound to one request, with that request's tools and template arguments."""

    @property
    def continues(self) -> bool:
        """Whether the request continues its last message, so that the template leaves it open."""

    @property
    def fingerprint(self) -> str:
        """Equal for two requests only if the same messages give them the same ids."""

    async def render(self, messages: Sequence[Message]) -> str | None:
        """The prompt for these messages, or None if the template refuses them."""

    async def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no BOS or EOS added. Raises `ContextFull` if it is far too long."""


class Probe(Protocol):
    """A template that is given its tools with each call, from which a profile is derived."""

    async def __call__(
        self, messages: Sequence[Message], *, prompt: bool, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str | None:
        """Render, with or without the generation `prompt`. None if the template refuses."""
