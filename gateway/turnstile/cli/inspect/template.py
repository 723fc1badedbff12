"""A chat template that transformers renders. It serves `turnstile.history` as `Template` and as `Probe`."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from turnstile.cli.errors import sentence
from turnstile.history.messages import Message, parts_of, text_of
from turnstile.history.scenes import chat

_QUESTION = "Qzask"


class LocalTemplate:
    continues = False
    fingerprint = "local"

    def __init__(self, tokenizer: Any, text: str | None, arguments: Mapping[str, Any]) -> None:
        """Without a `text`, the tokenizer's own template applies."""
        self.exists = bool(text or tokenizer.chat_template)
        self.error: str | None = None
        """Why it last refused to render."""
        self._tokenizer = tokenizer
        self._arguments = {**arguments, "chat_template": text, "tokenize": False}
        self._tools: Sequence[Mapping[str, Any]] | None = None
        self._wants_parts = False
        # A vision model's template may render only a list of parts, and ignore content that is a string.
        self._wants_parts = _QUESTION not in (self._apply(chat(_QUESTION), True, None) or "")

    def offering(self, tools: Sequence[Mapping[str, Any]] | None) -> "LocalTemplate":
        """The same template, for a request with these tools."""
        other = copy(self)
        other._tools = tools
        return other

    async def probe(
        self, messages: Sequence[Message], *, prompt: bool, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str | None:
        return self._apply(messages, prompt, tools)

    async def render(self, messages: Sequence[Message]) -> str | None:
        return self._apply(messages, True, self._tools)

    async def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _apply(
        self, messages: Sequence[Message], prompt: bool, tools: Sequence[Mapping[str, Any]] | None
    ) -> str | None:
        arguments = self._arguments | {"add_generation_prompt": prompt, "tools": tools}
        try:
            return str(self._tokenizer.apply_chat_template(list(map(self._prepared, messages)), **arguments))
        except Exception as error:  # A template is free to raise anything.
            self.error = sentence(error)
            return None

    def _prepared(self, message: Message) -> Message:
        """The message in the form in which vLLM would hand it to the template."""
        prepared = dict(message)
        in_parts = self._wants_parts and message["role"] != "tool"
        prepared["content"] = parts_of(message) if in_parts else text_of(message)
        if "reasoning" in message:
            prepared["reasoning_content"] = message["reasoning"]
        if calls := message.get("tool_calls"):
            prepared["tool_calls"] = [
                call
                | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
                for call in calls
            ]
        return prepared
