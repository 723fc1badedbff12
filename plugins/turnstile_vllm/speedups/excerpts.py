"""Rendering only the new part of a long chat. `turnstile.history.excerpts` says how."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple

from cachetools import LRUCache
from jinja2 import Environment, TemplateSyntaxError
from pydantic_core import to_json
from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer, resolve_chat_template

from turnstile.escaping.scope import Escape
from turnstile.history.excerpts import LARGEST_NUMBER, Shape, extended, is_exact
from turnstile.history.messages import Message, has_media
from turnstile.inflight.turn import Turn
from turnstile.renderings import Renderings, keys_of, last_reply
from turnstile_vllm.escaping import Rendered
from turnstile_vllm.request_template import RenderWhole
from turnstile_vllm.speedups import Serving

_FEW_MESSAGES = 48
"""A chat of up to this many messages is rendered whole, which takes about as long as two excerpts."""


def apply(serving: Serving) -> None:
    settings = serving.gateway.settings
    renderer: Any = serving.llm.renderer
    # Under `all`, one reply can change how every other reply is escaped, which an excerpt would miss.
    if type(renderer) is HfRenderer and settings.escape_control_tokens != Escape.ALL:
        serving.prompts.fast_path = Excerpts(renderer, settings.token_cache_size // 2)


class _Source(NamedTuple):
    """What we learn from a template's source."""

    digest: str
    time_formats: list[str]


@dataclass(slots=True)
class _Chat:
    whole: RenderWhole
    layout: bytes
    """A hash of everything that the result of the template's self-check depends on."""
    scope: bytes
    """A hash of the owner, and of everything but the messages that a rendering depends on."""
    last_message: Any = None
    """The last message of the latest rendering, as vLLM has parsed it."""

    async def text(self, messages: Sequence[Message]) -> str | None:
        try:
            (*_, self.last_message), prompt = await self.whole(messages)
        except Exception:  # A template is free to raise anything.
            return None
        return prompt["prompt"] if prompt.keys() == {"prompt"} else None


class Excerpts:
    """Implements `FastPath`."""

    def __init__(self, renderer: HfRenderer, size: int) -> None:
        self._renderer = renderer
        self._renderings = Renderings(size)
        self._exact: LRUCache[Hashable, bool] = LRUCache(256)
        self._trying: set[Hashable] = set()

    async def render(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams, *, marks: bool
    ) -> Rendered:
        """Of the messages that this returns, only the last is sure to have been parsed by vLLM."""
        if not (chat := self._chat(turn, whole, messages, params, marks)):
            return await whole(messages)
        keys = keys_of(chat.scope, messages)
        if text := await self._from_earlier_turn(chat, messages, keys):
            conversation, prompt = [*messages[:-1], chat.last_message], {"prompt": text}
        else:
            conversation, prompt = await whole(messages)
        if prompt.keys() == {"prompt"}:
            self._renderings.keep(keys, prompt["prompt"])
        return conversation, prompt

    async def render_edited(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams
    ) -> str | None:
        """Cache only the text before the last reply, because the next turn will not have the edited reply."""
        chat, reply = self._chat(turn, whole, messages, params, marks=True), last_reply(messages)
        if not (chat and reply and await self._is_exact(chat, messages)):
            return None
        earlier = messages[:reply]
        keys = keys_of(chat.scope, earlier)
        if not (text := await self._from_earlier_turn(chat, earlier, keys) or await chat.text(earlier)):
            return None
        self._renderings.keep(keys, text)
        return await extended(text, messages, reply, chat.text)

    async def _from_earlier_turn(
        self, chat: _Chat, messages: Sequence[Message], keys: dict[int, bytes]
    ) -> str | None:
        if (found := self._renderings.find(keys)) and await self._is_exact(chat, messages):
            known, text = found
            return await extended(text, messages, known, chat.text)
        return None

    async def _is_exact(self, chat: _Chat, messages: Sequence[Message]) -> bool:
        """Whether the template passes its self-check, which runs once. False while it is running."""
        key = chat.layout, (shape := Shape.of(messages))
        if key not in self._exact and key not in self._trying:
            self._trying.add(key)
            try:
                self._exact[key] = await is_exact(chat.text, shape)
            finally:
                self._trying.remove(key)
        return self._exact.get(key, False)

    def _chat(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams, marks: bool
    ) -> _Chat | None:
        """What rendering this chat from an excerpt needs, or None if it must be rendered whole."""
        if not _suits(turn, messages, params):
            return None
        renderer, arguments = self._renderer, params.chat_template_kwargs
        template = resolve_chat_template(
            renderer.get_tokenizer(),
            params.chat_template,
            arguments.get("tools"),
            model_config=renderer.model_config,
        )
        if not (template and (source := _read(template))):
            return None
        times = [datetime.now().strftime(pattern) for pattern in source.time_formats]
        layout = _digest(source.digest, params.chat_template_content_format, arguments | _has_tools(params))
        return _Chat(
            whole, layout, _digest(turn.owner, turn.options.cache_salt, layout.hex(), arguments, times, marks)
        )


def _suits(turn: Turn, messages: Sequence[Message], params: ChatParams) -> bool:
    arguments = params.chat_template_kwargs
    return (
        len(messages) > _FEW_MESSAGES
        and turn.owner is not None
        and not any(map(arguments.get, ("continue_final_message", "tokenize", "chat_template")))
        # The template might count messages up to a number that it is given.
        and not any(type(value) in (int, float) for value in arguments.values())
        # An iterator can be read only once, and excerpts render a message several times.
        and not any(hasattr(message.get("tool_calls"), "__next__") for message in messages)
        and not has_media(messages)
    )


def _has_tools(params: ChatParams) -> dict[str, bool]:
    return {name: bool(params.chat_template_kwargs.get(name)) for name in ("tools", "documents")}


def _digest(*values: object) -> bytes:
    return hashlib.sha256(to_json(values, fallback=repr)).digest()


@lru_cache(maxsize=16)
def _read(template: str) -> _Source | None:
    """None if the template must not be used for excerpts.

    That is so if it holds a number larger than its self-check covers, or a syntax error for vLLM to report.
    """
    try:
        tokens = [(kind, text) for _, kind, text in Environment().lex(template)]
    except TemplateSyntaxError:
        return None
    parsers: dict[str, Callable[[str], float]] = {"integer": partial(int, base=0), "float": float}
    if any(parsers[kind](text) > LARGEST_NUMBER for kind, text in tokens if kind in parsers):
        return None
    tells_time = ("name", "strftime_now") in tokens
    formats = [text for kind, text in tokens if tells_time and kind == "string" and "%" in text]
    return _Source(hashlib.sha256(template.encode()).hexdigest(), formats)
