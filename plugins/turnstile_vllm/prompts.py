"""The hook at which a chat becomes a prompt."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

from vllm.exceptions import ChatTemplateResolutionError
from vllm.renderers import ChatParams
from vllm.renderers.online_renderer import OnlineRenderer

from turnstile import metrics
from turnstile.errors import Refusal
from turnstile.escaping.marks import MARK
from turnstile.gateway import Gateway
from turnstile.history.arguments import with_parsable_arguments
from turnstile.history.messages import Message, text_of
from turnstile.history.prompt import Prompt
from turnstile.inflight.turn import Turn
from turnstile.pacing import pause_if_many
from turnstile.templates import NO_TEMPLATE
from turnstile_vllm.blame import blame
from turnstile_vllm.escaping import Escaping, Rendered, RenderMessages
from turnstile_vllm.messages import readable
from turnstile_vllm.prefills import render_prefilled
from turnstile_vllm.request_template import FastPath, RequestTemplate
from turnstile_vllm.templates import Templates
from turnstile_vllm.tokenizing import Tokenizing

_FEW_MESSAGES, _FEW_CHARACTERS = 8, 4096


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
        self.fast_path: FastPath | None = None

    async def render(
        self, turn: Turn | None, render: RenderMessages, messages: Sequence[Message], params: ChatParams
    ) -> Rendered:
        """Render a chat under its turn's history policy.

        The prompt's text may hold marks, which `Tokenizing.tokenize` removes.
        """
        if turn is None:
            return await self._render_without_history(render, readable(messages), params)
        template = await self._template(turn, params)
        built = await self._build(turn, messages, template)
        trivial = turn.profile is self._gateway.model.profile and _is_trivial(built.messages, params)
        render = self._render_in_place if trivial else partial(render_prefilled, render)
        if unbuilt := built.text is None and built.ids is None:
            await self._refuse_if_too_long(turn, built.messages, params)
        whole = partial(template.whole, render, marks=unbuilt, short=trivial)
        try:
            if self.fast_path:
                conversation, prompt = await self.fast_path.render(
                    turn, whole, built.messages, params, marks=unbuilt
                )
            else:
                conversation, prompt = await whole(built.messages)
        except ChatTemplateResolutionError:
            raise Refusal(NO_TEMPLATE, "messages") from None
        except Exception as error:
            if refusal := await blame(error, turn.recalled, template.try_rendering):
                raise refusal from error
            raise
        if (template.has_marked or MARK in prompt.get("prompt", "")) and turn.api.row.must_fit:
            metrics.escaped_prompts.inc()
        if built.text is not None:
            prompt["prompt"] = built.text
        if built.ids is not None:
            prompt["prompt_token_ids"] = built.ids
            if turn.options.wants_prompt_text:
                prompt["prompt"] = self._templates.decode(built.ids)
        return conversation, prompt

    async def _refuse_if_too_long(self, turn: Turn, messages: Sequence[Message], params: ChatParams) -> None:
        """Refuse a chat that cannot fit the context, before it is marked.

        Marking can triple a text's length, and never makes its prompt shorter, so that work would be wasted.
        """
        left_to_vllm = turn.api.row.has_own_limit or turn in self._truncated_by_vllm
        if left_to_vllm or not self._gateway.model.has_text_template:
            return
        if self._tokenizing.is_very_long(sum(len(text_of(message)) for message in messages)):
            text = await self._templates.text(with_parsable_arguments(messages), params)
            await self._tokenizing.refuse_if_too_long(text or "")

    async def _render_in_place(self, messages: Sequence[Message], params: ChatParams) -> Rendered:
        render: Callable[..., Any] = self._online.renderer.render_messages
        conversation, prompt = render(messages, params)
        return conversation, prompt

    async def _render_without_history(
        self, render: RenderMessages, messages: Sequence[Message], params: ChatParams
    ) -> Rendered:
        """Only escape control tokens, for routes that render a chat but have no turn, such as Cohere's."""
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
        """Handle a request that brings its own prompt ids, and check the ids that any request ends up with.

        vLLM does not render a request that brings its ids. Its turn still needs a profile and notes, so we
        build its prompt here, although the engine gets the request's ids.
        """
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

    async def _template(self, turn: Turn, params: ChatParams) -> RequestTemplate:
        profile = await self._templates.profile(params)
        return RequestTemplate(
            self._templates, self._escaping, self._tokenizing, params, profile, turn, self.fast_path
        )

    async def _build(self, turn: Turn, messages: Sequence[Message], template: RequestTemplate) -> Prompt:
        await pause_if_many(messages)
        return await turn.build_prompt(
            self._templates.acceptable(readable(messages)),
            template.profile,
            template,
            turn.options.window(self._online.model_config.max_model_len),
            self._gateway.sessions,
            template.written,
            self._templates.decode,
        )


def _is_trivial(messages: Sequence[Message], params: ChatParams) -> bool:
    """Whether the server's template renders this chat faster than the renderer's thread would wake."""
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
