"""Rendering chats with any chat template, and deriving the template's profile."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any, Literal

from cachetools import LRUCache
from vllm.exceptions import ChatTemplateResolutionError
from vllm.renderers import BaseRenderer, ChatParams
from vllm.utils.mistral import is_mistral_tokenizer

from turnstile.history.messages import Message
from turnstile.history.profile import Overrides, Profile, derive
from turnstile.vocabulary import Vocabulary
from turnstile_vllm import checkpoint
from turnstile_vllm.escaping import RenderMessages
from turnstile_vllm.mistral import for_mistral
from turnstile_vllm.prefills import render_prefilled

_PER_CALL = frozenset({"add_generation_prompt", "continue_final_message", "tokenize"})
"""The template arguments that differ between the renderings of one conversation."""
_NOT_LAYOUT = _PER_CALL | {"tools", "documents"}
"""The template arguments that a profile does not depend on."""


class Templates:
    """The model's chat template, and any that a request brings.

    Everything goes through vLLM's renderer, because some models' templates are Python and not Jinja.
    """

    def __init__(self, renderer: BaseRenderer[Any], vocabulary: Vocabulary, overrides: Overrides) -> None:
        self._tokenizer: Any = renderer.tokenizer
        self._fingerprint = checkpoint.fingerprint(self._tokenizer, vocabulary)
        self.renders_ids = is_mistral_tokenizer(self._tokenizer) or renderer.model_config.enable_prompt_embeds
        render: RenderMessages = renderer.render_messages_async  # type: ignore[assignment]
        self.render: RenderMessages = partial(render_prefilled, render)
        self._vocabulary = vocabulary
        self._eos = checkpoint.read_eos(self._tokenizer, renderer.model_config)
        self._overrides = overrides
        self._profiles: LRUCache[str, Profile] = LRUCache(256)

    def fingerprint(self, params: ChatParams) -> str:
        """Equal for two requests only if the same messages give them the same ids."""
        return _digest(params, _PER_CALL, self._fingerprint)

    def acceptable(self, messages: Sequence[Message]) -> Sequence[Message]:
        """`messages`, without what the model's tokenizer would refuse."""
        if is_mistral_tokenizer(self._tokenizer):
            return for_mistral(messages, self._tokenizer.version)
        return messages

    async def text(self, messages: Sequence[Message], params: ChatParams) -> str | None:
        """The prompt for `messages`, or None if the template refuses them."""
        try:
            _, prompt = await self.render(messages, params)
        except Exception:  # A template is free to raise anything.
            return None
        return self.as_text(prompt)

    def as_text(self, prompt: Mapping[str, Any]) -> str:
        return str(prompt["prompt"]) if "prompt" in prompt else self.decode(prompt["prompt_token_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    async def output(self, params: ChatParams) -> Literal["text", "ids"] | None:
        """Whether the renderer turns a chat into text or into ids. None if the model has no template."""
        try:
            _, prompt = await self.render([{"role": "user", "content": "Hello"}], params)
        except Exception as error:
            return None if isinstance(error, ChatTemplateResolutionError) else "text"
        return "ids" if "prompt_token_ids" in prompt else "text"

    async def profile(self, params: ChatParams) -> Profile:
        """The template's profile, which is derived once for each template and set of template arguments."""
        key = _digest(params, _NOT_LAYOUT)
        if (profile := self._profiles.get(key)) is None:

            async def probe(
                messages: Sequence[Message], *, prompt: bool, tools: Sequence[Mapping[str, Any]] | None = None
            ) -> str | None:
                arguments = {
                    name: value for name, value in params.chat_template_kwargs.items() if name != "documents"
                }
                arguments |= {
                    "add_generation_prompt": prompt,
                    "continue_final_message": False,
                    "tools": deepcopy(tools),
                }
                return await self.text(deepcopy(messages), replace(params, chat_template_kwargs=arguments))

            profile = await derive(probe, self._vocabulary, self._eos, self._overrides, date.today())
            self._profiles[key] = profile
        return profile


def _digest(params: ChatParams, without: frozenset[str], salt: str = "") -> str:
    """A hash of the template, and of its arguments except those in `without`."""
    arguments = {
        name: value
        for name, value in params.chat_template_kwargs.items()
        if value is not None and name not in without
    }
    # Each API describes the same tool with a different set of null fields, so those are left out.
    if tools := arguments.pop("tools", None):
        arguments["tools"] = [_without_nulls(tool.get("function", tool)) for tool in tools]
    described = json.dumps([salt, params.chat_template, arguments], sort_keys=True, default=repr)
    return hashlib.sha256(described.encode()).hexdigest()


def _without_nulls(value: Mapping[str, Any]) -> dict[str, Any]:
    return {key: entry for key, entry in value.items() if entry is not None and key != "type"}
