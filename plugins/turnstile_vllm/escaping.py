"""Marking the control tokens that a chat's text spells, so that `Tokenizing` encodes them as text."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from vllm.renderers import ChatParams
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.async_utils import make_async
from vllm.utils.mistral import is_mistral_tokenizer

from turnstile.errors import Refusal
from turnstile.escaping.chats import Chat, marked, with_strings
from turnstile.escaping.marks import MARK, unmarked
from turnstile.escaping.scope import Escape, EscapeScope, turn_markers
from turnstile.history.messages import Message
from turnstile.history.profile import Profile
from turnstile.model import Model
from turnstile.stops.reply import Span

Rendered = tuple[Any, dict[str, Any]]
RenderMessages = Callable[[Sequence[Message], ChatParams], Awaitable[Rendered]]


class Escaping:
    def __init__(self, online: OnlineRenderer, model: Model, escape: Escape) -> None:
        self._executor = online.renderer._executor
        self._defaults: Mapping[str, Any] = online.default_chat_template_kwargs
        self._vocabulary = model.vocabulary
        # Mistral's tokenizer never reads text as a control token, so there is nothing to escape. For the same
        # reason, tokenizing a text rendering would lose the template's own control tokens.
        self._is_off = escape is Escape.NONE or is_mistral_tokenizer(online.renderer.tokenizer)
        self._markers = turn_markers(model.profile, model.vocabulary)
        self._scope_of = lru_cache(16)(partial(EscapeScope.of, escape, vocabulary=model.vocabulary))
        self._scope = self._scope_of(self._markers)

    async def render(
        self,
        render: RenderMessages,
        messages: Sequence[Message],
        params: ChatParams,
        profile: Profile,
        *,
        short: bool = False,
    ) -> Rendered | None:
        """Render the chat with marks. They appear only in the prompt's text. None if no mark is needed.

        A `short` chat is searched in this thread, which is quicker than handing it to the renderer's.
        """
        if self._is_off:
            return None
        scope, chat = await self._scope_for(profile), Chat(messages, self._of_the_request(params))
        try:
            chats = marked(chat, scope) if short else await make_async(marked, self._executor)(chat, scope)
        except RecursionError:
            raise Refusal("A tool call's arguments are nested too deeply.", "messages") from None
        try:
            renderings = [await render(chat.messages, _as_text(params, chat.arguments)) for chat in chats]
        except Exception:
            if not await make_async(chats[0].has_marks, self._executor)():
                return None
            # The error may quote a mark, which must stay secret. If the template also refuses the unmarked
            # chat, raise that error instead.
            await render(messages, params)
            raise Refusal(
                "The chat template cannot render a control token here as text.", "messages"
            ) from None
        # Some renderers return ids even when asked for text, and all do if the prompt holds embeddings.
        if not renderings or any("prompt_token_ids" in prompt for _, prompt in renderings):
            return None
        return await make_async(_settled, self._executor)(chats[0], renderings, scope)

    async def written(self, spans: Sequence[Span], profile: Profile) -> str:
        """The text of a reply as the model wrote it.

        A control token that the model sampled stays a control token. One that it spelled out is marked.
        """
        spellings = (await self._scope_for(profile)).anywhere
        texts = (span.raw if span.token else spellings.mark(span.text) for span in spans)
        return spellings.settle("".join(texts))

    async def _scope_for(self, profile: Profile) -> EscapeScope:
        """What to escape. A request's template or arguments can add markers, but never remove one."""
        if (markers := turn_markers(profile, self._vocabulary)) <= self._markers:
            return self._scope
        return await make_async(self._scope_of, self._executor)(self._markers | markers)

    def _of_the_request(self, params: ChatParams) -> dict[str, Any]:
        """The template arguments that the request set. The operator's defaults are trusted."""
        return {
            name: value
            for name, value in params.chat_template_kwargs.items()
            if name != "chat_template" and value != self._defaults.get(name)
        }


def _as_text(params: ChatParams, arguments: Mapping[str, Any]) -> ChatParams:
    return replace(
        params, chat_template_kwargs={**params.chat_template_kwargs, **arguments, "tokenize": False}
    )


def _settled(chat: Chat, renderings: Sequence[Rendered], scope: EscapeScope) -> Rendered | None:
    """Choose between the renderings of the chats that `marked` returned, and settle the seams of that one."""
    (conversation, prompt), *others = renderings
    for other in others:
        if unmarked(other[1]["prompt"]) != unmarked(prompt["prompt"]):
            conversation, prompt = other
    text = scope.anywhere.settle(prompt["prompt"])
    # A chat with marks keeps this rendering even if no mark is left in it. A template that truncates text may
    # have dropped the mark, and would keep the whole spelling of the shorter, unmarked text.
    if not (MARK in text or chat.has_marks()):
        return None
    return with_strings(conversation, unmarked), {**prompt, "prompt": text}  # `echo` reads the conversation.
