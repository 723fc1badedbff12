"""The hook at which a chat becomes a prompt."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any, Literal, Protocol
from weakref import WeakSet

from cachetools import LRUCache
from vllm.exceptions import ChatTemplateResolutionError
from vllm.renderers import BaseRenderer, ChatParams
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.mistral import is_mistral_tokenizer

from turnstile import metrics
from turnstile.errors import Refusal
from turnstile.escaping.marks import MARK
from turnstile.gateway import Gateway
from turnstile.history.arguments import with_parsable_arguments
from turnstile.history.messages import Message, text_of
from turnstile.history.policy import Tokens
from turnstile.history.profile import Overrides, Profile, derive
from turnstile.history.prompt import Prompt
from turnstile.inflight.turn import Turn
from turnstile.pacing import pause_if_many
from turnstile.stops.reply import Span
from turnstile.templates import NO_TEMPLATE
from turnstile.vocabulary import Vocabulary
from turnstile_vllm import checkpoint
from turnstile_vllm.escaping import Escaping, Rendered, RenderMessages
from turnstile_vllm.faults import blame
from turnstile_vllm.messages import readable
from turnstile_vllm.mistral import for_mistral
from turnstile_vllm.prefills import render_prefilled
from turnstile_vllm.tokenizing import Tokenizing

RenderWhole = Callable[[Sequence[Message]], Awaitable[Rendered]]

_PER_CALL = frozenset({"add_generation_prompt", "continue_final_message", "tokenize"})
_FEW_MESSAGES, _FEW_CHARACTERS = 8, 4096
_NOT_LAYOUT = _PER_CALL | {"tools", "documents"}


class ShortCut(Protocol):
    """Gives what `whole(messages)` would, in less time."""

    async def render(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams, *, marks: bool
    ) -> Rendered:
        """For a prompt. `marks` says whether `whole` makes any."""

    async def render_edited(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams
    ) -> str | None:
        """For a chat whose last reply is not the one that its next turn will have. None if it cannot."""


class Templates:
    """The model's chat template, or a request's own, through vLLM's renderer: some are Python, not Jinja."""

    def __init__(self, renderer: BaseRenderer[Any], vocabulary: Vocabulary, overrides: Overrides) -> None:
        self.tokenizer: Any = renderer.tokenizer
        self.fingerprint = checkpoint.fingerprint(self.tokenizer, vocabulary)
        self.renders_ids = is_mistral_tokenizer(self.tokenizer) or renderer.model_config.enable_prompt_embeds
        render: RenderMessages = renderer.render_messages_async  # type: ignore[assignment]
        self.render: RenderMessages = partial(render_prefilled, render)
        self._vocabulary = vocabulary
        self._eos = checkpoint.read_eos(self.tokenizer, renderer.model_config)
        self._overrides = overrides
        self._profiles: LRUCache[str, Profile] = LRUCache(256)

    def acceptable(self, messages: Sequence[Message]) -> Sequence[Message]:
        if is_mistral_tokenizer(self.tokenizer):
            return for_mistral(messages, self.tokenizer.version)
        return messages

    async def text(self, messages: Sequence[Message], params: ChatParams) -> str | None:
        try:
            _, prompt = await self.render(messages, params)
        except Exception:  # A template is free to raise anything.
            return None
        if "prompt" in prompt:
            return str(prompt["prompt"])
        return str(self.tokenizer.decode(prompt["prompt_token_ids"], skip_special_tokens=False))

    async def output(self, params: ChatParams) -> Literal["text", "ids"] | None:
        """What the renderer makes of a chat; None if the model has no template."""
        try:
            _, prompt = await self.render([{"role": "user", "content": "Hello"}], params)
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


@dataclass(slots=True)
class _RequestTemplate:
    """Its renderings may hold marks, which its `encode` understands."""

    templates: Templates
    escaping: Escaping
    tokenizing: Tokenizing
    params: ChatParams
    profile: Profile
    turn: Turn
    short_cut: ShortCut | None
    has_marked: bool = False

    @property
    def continues(self) -> bool:
        return bool(self.params.chat_template_kwargs.get("continue_final_message"))

    @property
    def fingerprint(self) -> str:
        return _digest(self.params, _PER_CALL, self.templates.fingerprint)

    async def render(self, messages: Sequence[Message]) -> str | None:
        options, whole = self.turn.options, partial(self.whole, self.templates.render)
        # Truncation renders many chats that no later turn begins with.
        is_extending = options.policy.tokens is Tokens.SAMPLED and not options.truncate
        short_cut = self.short_cut if is_extending else None
        if short_cut and (text := await short_cut.render_edited(self.turn, whole, messages, self.params)):
            self.has_marked |= MARK in text
            return text
        messages = with_parsable_arguments(messages)
        try:
            marked = await self.marked(self.templates.render, messages)
        except Exception:  # A template is free to raise anything.
            return None
        return marked[1]["prompt"] if marked else await self.templates.text(messages, self.params)

    async def whole(
        self, render: RenderMessages, messages: Sequence[Message], *, marks: bool = True, short: bool = False
    ) -> Rendered:
        # Only now, because notes are keyed by the calls as the client saw them.
        messages = with_parsable_arguments(messages)
        marked = await self.marked(render, messages, short=short) if marks else None
        return marked or await render(messages, self.params)

    async def rehearse(self, messages: Sequence[Message]) -> None:
        """Raises what rendering `messages` would, and leaves the turn as it is."""
        mended = self.profile.alternation.mended(self.templates.acceptable(messages))
        await self.templates.render(with_parsable_arguments(mended), self.params)

    async def marked(
        self, render: RenderMessages, messages: Sequence[Message], *, short: bool = False
    ) -> Rendered | None:
        rendered = await self.escaping.render(render, messages, self.params, self.profile, short=short)
        self.has_marked |= rendered is not None and MARK in rendered[1]["prompt"]
        return rendered

    async def written(self, spans: Sequence[Span]) -> str:
        text = await self.escaping.written(spans, self.profile)
        self.has_marked |= MARK in text
        return text

    async def encode(self, text: str) -> list[int]:
        return await self.tokenizing.encode(text, self.turn)

    def decode(self, ids: list[int]) -> str:
        return str(self.templates.tokenizer.decode(ids, skip_special_tokens=False))


class Prompts:
    def __init__(
        self,
        online: OnlineRenderer,
        gateway: Gateway,
        templates: Templates,
        escaping: Escaping,
        tokenizing: Tokenizing,
    ) -> None:
        self._online = online
        self._gateway = gateway
        self._templates = templates
        self._escaping = escaping
        self._tokenizing = tokenizing
        self._truncated_by_vllm: WeakSet[Turn] = WeakSet()
        self.short_cut: ShortCut | None = None

    async def render(
        self, turn: Turn | None, render: RenderMessages, messages: Sequence[Message], params: ChatParams
    ) -> Rendered:
        """The prompt's text may hold marks, which `Tokenizing.tokenize` takes out again."""
        if turn is None:
            return await self._render_without_history(render, readable(messages), params)
        template = await self._template(turn, params)
        built = await self._build(turn, messages, template)
        trivial = turn.profile is self._gateway.model.profile and _is_trivial(built.messages, params)
        render = self._render_in_place if trivial else partial(render_prefilled, render)
        if unbuilt := built.text is None and built.ids is None:
            await self._refuse_hopeless(turn, built.messages, params)
        whole = partial(template.whole, render, marks=unbuilt, short=trivial)
        try:
            if self.short_cut:
                conversation, prompt = await self.short_cut.render(
                    turn, whole, built.messages, params, marks=unbuilt
                )
            else:
                conversation, prompt = await whole(built.messages)
        except ChatTemplateResolutionError:
            raise Refusal(NO_TEMPLATE, "messages") from None
        except Exception as error:
            if refusal := await blame(error, turn.recalled, template.rehearse):
                raise refusal from error
            raise
        if (template.has_marked or MARK in prompt.get("prompt", "")) and turn.api.row.must_fit:
            metrics.escaped_prompts.inc()
        if built.text is not None:
            prompt["prompt"] = built.text
        if built.ids is not None:
            prompt["prompt_token_ids"] = built.ids
            if turn.options.wants_prompt_text:
                prompt["prompt"] = template.decode(built.ids)
        return conversation, prompt

    async def _refuse_hopeless(self, turn: Turn, messages: Sequence[Message], params: ChatParams) -> None:
        """Marks can triple a text and never shorten its prompt, so one that cannot fit is spared them."""
        left_to_vllm = turn.api.row.has_own_limit or turn in self._truncated_by_vllm
        if left_to_vllm or not self._gateway.model.has_text_template:
            return
        if self._tokenizing.is_suspect(sum(len(text_of(message)) for message in messages)):
            text = await self._templates.text(with_parsable_arguments(messages), params)
            await self._tokenizing.refuse_hopeless(text or "")

    async def _render_in_place(self, messages: Sequence[Message], params: ChatParams) -> Rendered:
        render: Callable[..., Any] = self._online.renderer.render_messages
        conversation, prompt = render(messages, params)
        return conversation, prompt

    async def _render_without_history(
        self, render: RenderMessages, messages: Sequence[Message], params: ChatParams
    ) -> Rendered:
        """For vLLM's other routes that render a chat, such as Cohere's."""
        profile = await self._templates.profile(params)
        if marked := await self._escaping.render(render, messages, params, profile):
            metrics.escaped_prompts.inc()
        return marked or await render(messages, params)

    async def preprocess(
        self,
        turn: Turn,
        preprocess: Callable[..., Awaitable[tuple[list[Any], Any]]],
        request: Any,
        messages: Sequence[Message],
        **how: Any,
    ) -> Any:
        """The engine gets the ids that a request brings. The turn still needs its profile and its notes."""
        if getattr(request, "truncate_prompt_tokens", None) is not None:
            self._truncated_by_vllm.add(turn)
        brings_ids = "prompt_token_ids" in (getattr(request, "kv_transfer_params", None) or ())
        conversation, inputs = await preprocess(request, messages, **how)
        if brings_ids and not conversation:
            params = request.build_chat_params(
                how["default_template"],
                how["default_template_content_format"],
                self._online.reasoning_effort_map,
            )
            defaults = {"tools": how.get("tool_dicts"), "tokenize": self._templates.renders_ids}
            params = params.with_defaults(how["default_template_kwargs"] | defaults)
            await self._build(turn, messages, await self._template(turn, params))
        if ids := inputs[0].get("prompt_token_ids"):
            turn.check_prompt(ids)
        return conversation, inputs

    async def _template(self, turn: Turn, params: ChatParams) -> _RequestTemplate:
        profile = await self._templates.profile(params)
        return _RequestTemplate(
            self._templates, self._escaping, self._tokenizing, params, profile, turn, self.short_cut
        )

    async def _build(self, turn: Turn, messages: Sequence[Message], template: _RequestTemplate) -> Prompt:
        await pause_if_many(messages)
        return await turn.build_prompt(
            self._templates.acceptable(readable(messages)),
            template.profile,
            template,
            turn.options.window(self._online.model_config.max_model_len),
            self._gateway.sessions,
            template.written,
            template.decode,
        )


def _is_trivial(messages: Sequence[Message], params: ChatParams) -> bool:
    """Whether the server's own template renders this in less time than it takes to wake vLLM's thread."""
    arguments = params.chat_template_kwargs
    return (
        len(messages) <= _FEW_MESSAGES
        and not (arguments.get("tools") or arguments.get("documents") or arguments.get("tokenize"))
        and all(isinstance(message.get("content"), str) and len(message) == 2 for message in messages)
        and sum(len(message["content"]) + len(message["role"]) for message in messages) <= _FEW_CHARACTERS
        and all(isinstance(value, int | None) or _is_short(value) for value in arguments.values())
    )


def _is_short(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _FEW_CHARACTERS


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
