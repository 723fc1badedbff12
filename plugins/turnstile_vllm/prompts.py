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
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.mistral import is_mistral_tokenizer

from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.history.messages import Message
from turnstile.history.profile import Overrides, Profile, derive
from turnstile.history.prompt import Prompt
from turnstile.inflight.turn import Turn
from turnstile.pacing import pause_if_many
from turnstile.templates import NO_TEMPLATE
from turnstile.vocabulary import Vocabulary
from turnstile_vllm import checkpoint
from turnstile_vllm.messages import readable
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
        self.renders_ids = is_mistral_tokenizer(self.tokenizer) or renderer.model_config.enable_prompt_embeds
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


class Prompts:
    def __init__(
        self, online: OnlineRenderer, gateway: Gateway, templates: Templates, tokenizing: Tokenizing
    ) -> None:
        self._online = online
        self._gateway = gateway
        self._templates = templates
        self._tokenizing = tokenizing

    async def render(
        self, turn: Turn, render: RenderMessages, messages: Sequence[Message], params: ChatParams
    ) -> Rendered:
        built = await self._build(turn, messages, params)
        try:
            if turn.profile is self._gateway.model.profile and _is_trivial(built.messages, params):
                in_place: Callable[..., Any] = self._online.renderer.render_messages
                conversation, prompt = in_place(built.messages, params)
            else:
                conversation, prompt = await render(built.messages, params)
        except ChatTemplateResolutionError:
            raise Refusal(NO_TEMPLATE, "messages") from None
        if built.text is not None:
            prompt["prompt"] = built.text
        if built.ids is not None:
            prompt["prompt_token_ids"] = built.ids
            if turn.options.wants_prompt_text:
                prompt["prompt"] = self._templates.tokenizer.decode(built.ids, skip_special_tokens=False)
        return conversation, prompt

    async def preprocess(
        self,
        turn: Turn,
        preprocess: Callable[..., Awaitable[tuple[list[Any], Any]]],
        request: Any,
        messages: Sequence[Message],
        **how: Any,
    ) -> Any:
        """The engine gets the ids that a request brings. The turn still needs its profile and its notes."""
        brings_ids = "prompt_token_ids" in (getattr(request, "kv_transfer_params", None) or ())
        conversation, inputs = await preprocess(request, messages, **how)
        if brings_ids and not conversation:
            params = request.build_chat_params(
                how["default_template"],
                how["default_template_content_format"],
                self._online.reasoning_effort_map,
            )
            defaults = {"tools": how.get("tool_dicts"), "tokenize": self._templates.renders_ids}
            await self._build(turn, messages, params.with_defaults(how["default_template_kwargs"] | defaults))
        return conversation, inputs

    async def _build(self, turn: Turn, messages: Sequence[Message], params: ChatParams) -> Prompt:
        await pause_if_many(messages)
        return await turn.build_prompt(
            readable(messages),
            await self._templates.profile(params),
            _RequestTemplate(self._templates, self._tokenizing, params, turn),
            turn.options.window(self._online.model_config.max_model_len),
            self._gateway.sessions,
        )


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
