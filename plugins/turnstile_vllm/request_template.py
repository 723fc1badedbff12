"""The chat template as the history policy sees it: bound to one request, and escaping control tokens."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from vllm.renderers import ChatParams

from turnstile.escaping.marks import MARK
from turnstile.history.arguments import with_parsable_arguments
from turnstile.history.messages import Message
from turnstile.history.policy import Tokens
from turnstile.history.profile import Profile
from turnstile.inflight.turn import Turn
from turnstile.stops.reply import Span
from turnstile_vllm.escaping import Escaping, Rendered, RenderMessages
from turnstile_vllm.templates import Templates
from turnstile_vllm.tokenizing import Tokenizing

RenderWhole = Callable[[Sequence[Message]], Awaitable[Rendered]]
"""Renders every message of a chat, with no fast path."""


class FastPath(Protocol):
    """A speed-up that returns what `whole(messages)` would, in less time."""

    async def render(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams, *, marks: bool
    ) -> Rendered:
        """Render a turn's prompt. `marks` says whether `whole` marks spelled control tokens."""

    async def render_edited(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams
    ) -> str | None:
        """Render a chat whose last reply the history policy has edited. None if there is no fast way.

        The next turn will not have the edited reply, so it cannot build on this rendering.
        """


@dataclass(slots=True)
class RequestTemplate:
    """Implements `turnstile.history.template.Template`.

    Its renderings may hold marks (see `turnstile.escaping.marks`), which its `encode` understands.
    """

    templates: Templates
    escaping: Escaping
    tokenizing: Tokenizing
    params: ChatParams
    profile: Profile
    turn: Turn
    fast_path: FastPath | None
    has_marked: bool = False
    """Whether any text that it has returned held a mark."""

    @property
    def continues(self) -> bool:
        return bool(self.params.chat_template_kwargs.get("continue_final_message"))

    @property
    def fingerprint(self) -> str:
        return self.templates.fingerprint(self.params)

    async def render(self, messages: Sequence[Message]) -> str | None:
        options, whole = self.turn.options, partial(self.whole, self.templates.render)
        # The fast path caches what it renders, and truncation tries many chats that no later turn begins
        # with.
        is_extending = options.policy.tokens is Tokens.SAMPLED and not options.truncate
        fast_path = self.fast_path if is_extending else None
        if fast_path and (text := await fast_path.render_edited(self.turn, whole, messages, self.params)):
            self.has_marked |= MARK in text
            return text
        try:
            _, prompt = await whole(messages)
        except Exception:  # A template is free to raise anything.
            return None
        return self.templates.as_text(prompt)

    async def whole(
        self, render: RenderMessages, messages: Sequence[Message], *, marks: bool = True, short: bool = False
    ) -> Rendered:
        """Implements `RenderWhole`. `short` is as in `Escaping.render`."""
        # This is not done earlier, because notes are keyed by the calls as the client saw them.
        messages = with_parsable_arguments(messages)
        if marks:
            marked = await self.escaping.render(render, messages, self.params, self.profile, short=short)
            if marked:
                self.has_marked |= MARK in marked[1]["prompt"]
                return marked
        return await render(messages, self.params)

    async def try_rendering(self, messages: Sequence[Message]) -> None:
        """Raise any error that rendering `messages` would, without changing the turn."""
        mended = self.profile.alternation.mended(self.templates.acceptable(messages))
        await self.templates.render(with_parsable_arguments(mended), self.params)

    async def written(self, spans: Sequence[Span]) -> str:
        """The prompt's text for a cut reply that is being continued."""
        text = await self.escaping.written(spans, self.profile)
        self.has_marked |= MARK in text
        return text

    async def encode(self, text: str) -> list[int]:
        return await self.tokenizing.encode(text, self.turn)
