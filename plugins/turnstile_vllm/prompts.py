"""The hook at which a chat becomes a prompt."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal

from cachetools import LRUCache
from vllm.exceptions import ChatTemplateResolutionError
from vllm.renderers import BaseRenderer, ChatParams

from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.history.messages import Message
from turnstile.history.profile import Overrides, Profile, derive
from turnstile.history.truncation import Window
from turnstile.inflight.turn import Turn, current_turn
from turnstile.pacing import pause_if_many
from turnstile.templates import NO_TEMPLATE
from turnstile.vocabulary import Vocabulary
from turnstile_vllm import checkpoint
from turnstile_vllm.messages import readable
from turnstile_vllm.refusals import reported
from turnstile_vllm.seams import wrap
from turnstile_vllm.tokenizing import Tokenizing

Rendered = tuple[Any, dict[str, Any]]
RenderMessages = Callable[[Sequence[Message], ChatParams], Awaitable[Rendered]]

_PER_CALL = frozenset({"add_generation_prompt", "continue_final_message", "tokenize"})
_FEW_MESSAGES, _FEW_CHARACTERS = 8, 4096
_NOT_LAYOUT = _PER_CALL | {"tools", "documents"}


class Templates:
    """The model's chat template, or a request's own, through vLLM's renderer: some are Python, not Jinja."""

    def __init__(self, renderer: BaseRenderer[Any], vocabulary: Vocabulary, overrides: Overrides) -> None:
        self.tokenizer: Any = renderer.tokenizer
        self.fingerprint = checkpoint.fingerprint(self.tokenizer, vocabulary)
        self._render: RenderMessages = renderer.render_messages_async  # type: ignore[assignment]
        self._vocabulary = vocabulary
        self._eos = checkpoint.read_eos(self.tokenizer, renderer.model_config)
        self._overrides = overrides
        self._profiles: LRUCache[str, Profile] = LRUCache(256)

    async def text(self, messages: Sequence[Message], params: ChatParams) -> str | None:
        try:
            _, prompt = await self._render(messages, params)
        except Exception:  # A template is free to raise anything.
            return None
        if "prompt" in prompt:
            return str(prompt["prompt"])
        return str(self.tokenizer.decode(prompt["prompt_token_ids"], skip_special_tokens=False))

    async def output(self, params: ChatParams) -> Literal["text", "ids"] | None:
        """What the renderer makes of a chat; None if the model has no template."""
        try:
            _, prompt = await self._render([{"role": "user", "content": "Hello"}], params)
        except Exception as error:
            return None if isinstance(error, ChatTemplateResolutionError) else "text"
        return "ids" if "prompt_token_ids" in prompt else "text"

    async def profile(self, params: ChatParams) -> Profile:
        """Derived once for each template and set of template arguments."""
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


@dataclass(frozen=True, slots=True)
class _RequestTemplate:
    templates: Templates
    tokenizing: Tokenizing
    params: ChatParams
    turn: Turn

    @property
    def continues(self) -> bool:
        return bool(self.params.chat_template_kwargs.get("continue_final_message"))

    @property
    def fingerprint(self) -> str:
        return _digest(self.params, _PER_CALL, self.templates.fingerprint)

    async def render(self, messages: Sequence[Message]) -> str | None:
        return await self.templates.text(messages, self.params)

    async def encode(self, text: str) -> list[int]:
        return await self.tokenizing.encode(text, self.turn)


def hook_prompts(
    renderer: BaseRenderer[Any], gateway: Gateway, templates: Templates, tokenizing: Tokenizing
) -> None:
    render_in_place: Callable[..., Any] = renderer.render_messages

    async def render_messages(
        render: RenderMessages, messages: Sequence[Message], params: ChatParams
    ) -> Rendered:
        turn = current_turn.get()
        if turn is None:
            return await render(messages, params)
        await pause_if_many(messages)
        options = turn.options
        window = Window(renderer.model_config.max_model_len, options.max_tokens) if options.truncate else None
        template = _RequestTemplate(templates, tokenizing, params, turn)
        profile = await templates.profile(params)
        with reported():
            built = await gateway.prompt(turn, readable(messages), profile, template, window)
            try:
                if profile is gateway.model.profile and _is_trivial(built.messages, params):
                    conversation, prompt = render_in_place(built.messages, params)
                else:
                    conversation, prompt = await render(built.messages, params)
            except ChatTemplateResolutionError:
                raise Refusal(NO_TEMPLATE, "messages") from None
        if built.text is not None:
            prompt["prompt"] = built.text
        if built.ids is not None:
            prompt["prompt_token_ids"] = built.ids
            if options.wants_prompt_text:
                prompt["prompt"] = templates.tokenizer.decode(built.ids, skip_special_tokens=False)
        return conversation, prompt

    wrap(renderer, "render_messages_async", render_messages)


def _is_trivial(messages: Sequence[Message], params: ChatParams) -> bool:
    """Whether the server's own template renders this in less time than it takes to wake vLLM's thread."""
    arguments = params.chat_template_kwargs
    return (
        len(messages) <= _FEW_MESSAGES
        and not (arguments.get("tools") or arguments.get("documents") or arguments.get("tokenize"))
        and all(isinstance(message.get("content"), str) and len(message) == 2 for message in messages)
        and sum(len(message["content"]) for message in messages) <= _FEW_CHARACTERS
    )


def _digest(params: ChatParams, without: frozenset[str], salt: str = "") -> str:
    arguments = {
        name: value
        for name, value in params.chat_template_kwargs.items()
        if value is not None and name not in without
    }
    # Each API spells the same tool with its own set of empty keys.
    if tools := arguments.pop("tools", None):
        arguments["tools"] = [_without_nulls(tool.get("function", tool)) for tool in tools]
    described = json.dumps([salt, params.chat_template, arguments], sort_keys=True, default=repr)
    return hashlib.sha256(described.encode()).hexdigest()


def _without_nulls(value: Mapping[str, Any]) -> dict[str, Any]:
    return {key: entry for key, entry in value.items() if entry is not None and key != "type"}
