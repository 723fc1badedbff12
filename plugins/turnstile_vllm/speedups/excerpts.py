"""Rendering only the new part of a long chat. `turnstile.history.excerpts` says how."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from cachetools import LRUCache
from jinja2 import Environment
from pydantic_core import to_json
from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer, resolve_chat_template

from turnstile.escaping.scope import Escape
from turnstile.history.excerpts import LARGEST_NUMBER, extended, is_exact
from turnstile.history.messages import Message, has_media
from turnstile.inflight.turn import Turn
from turnstile.renderings import Renderings, keys_of
from turnstile_vllm.escaping import Rendered
from turnstile_vllm.prompts import RenderWhole
from turnstile_vllm.speedups import Serving

_FEW_MESSAGES = 48
"""So few take about as long to render as two excerpts do."""


def apply(serving: Serving) -> None:
    settings = serving.gateway.settings
    renderer: Any = serving.llm.renderer
    # Under `all`, one reply can decide how the markers of every other are escaped.
    if type(renderer) is HfRenderer and settings.escape_control_tokens != Escape.ALL:
        serving.prompts.short_cut = Excerpts(renderer, settings.token_cache_size // 2).render


class _Source(NamedTuple):
    """What can be read off a template's text."""

    digest: str
    has_large_number: bool
    time_formats: list[str]


class Excerpts:
    def __init__(self, renderer: HfRenderer, size: int) -> None:
        self._renderer = renderer
        self._renderings = Renderings(size)
        self._exact: LRUCache[bytes, bool] = LRUCache(256)

    async def render(
        self, turn: Turn, whole: RenderWhole, messages: Sequence[Message], params: ChatParams
    ) -> Rendered:
        """As `whole(messages)`. Of the messages that come back, only the last is sure to be parsed."""
        if not (_suits(turn, messages, params) and (source := self._source(params))):
            return await whole(messages)
        arguments, latest = params.chat_template_kwargs, list[Any]()
        times = [datetime.now().strftime(pattern) for pattern in source.time_formats]
        layout = _digest(source.digest, params.chat_template_content_format, arguments | _has_tools(params))
        keys = keys_of(_digest(turn.owner, turn.options.cache_salt, layout.hex(), arguments, times), messages)

        async def text_of(some: Sequence[Message]) -> str | None:
            try:
                latest[:], prompt = await whole(some)
            except Exception:  # A template is free to raise anything.
                return None
            return prompt["prompt"] if prompt.keys() == {"prompt"} else None

        if found := self._renderings.find(keys):
            if (exact := self._exact.get(layout)) is None:
                self._exact[layout] = False  # Meanwhile, other requests do without.
                exact = self._exact[layout] = await is_exact(text_of)
            if exact and (text := await extended(found[1], messages, found[0], text_of)):
                self._renderings.keep(keys, text)
                return [*messages[:-1], latest[-1]], {"prompt": text}
        conversation, prompt = await whole(messages)
        if prompt.keys() == {"prompt"}:
            self._renderings.keep(keys, prompt["prompt"])
        return conversation, prompt

    def _source(self, params: ChatParams) -> _Source | None:
        """None if the template could count further than its self-check does."""
        renderer, tools = self._renderer, params.chat_template_kwargs.get("tools")
        text = resolve_chat_template(
            renderer.get_tokenizer(), params.chat_template, tools, model_config=renderer.model_config
        )
        return source if text and not (source := _read(text)).has_large_number else None


def _suits(turn: Turn, messages: Sequence[Message], params: ChatParams) -> bool:
    arguments = params.chat_template_kwargs
    return (
        len(messages) > _FEW_MESSAGES
        and turn.owner is not None
        and not any(map(arguments.get, ("continue_final_message", "tokenize", "chat_template")))
        and not any(type(value) in (int, float) for value in arguments.values())  # It may count up to one.
        and not any(hasattr(message.get("tool_calls"), "__next__") for message in messages)  # Read only once.
        and not has_media(messages)
    )


def _has_tools(params: ChatParams) -> dict[str, bool]:
    return {name: bool(params.chat_template_kwargs.get(name)) for name in ("tools", "documents")}


def _digest(*values: object) -> bytes:
    return hashlib.sha256(to_json(values, fallback=repr)).digest()


@lru_cache(maxsize=16)
def _read(template: str) -> _Source:
    tokens = [(kind, text) for _, kind, text in Environment().lex(template)]
    numbers = [
        int(text, 0) if kind == "integer" else float(text)
        for kind, text in tokens
        if kind in ("integer", "float")
    ]
    tells_time = ("name", "strftime_now") in tokens
    return _Source(
        hashlib.sha256(template.encode()).hexdigest(),
        max(numbers, default=0) > LARGEST_NUMBER,
        [text for kind, text in tokens if tells_time and kind == "string" and "%" in text],
    )
