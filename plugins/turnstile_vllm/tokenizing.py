"""Tokenizing a turn's prompt through the piece cache, and refusing early a prompt that cannot fit."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from vllm.renderers import BaseRenderer, TokenizeParams

from turnstile.errors import ContextFull
from turnstile.escaping.marks import MARK
from turnstile.history.profile import Profile
from turnstile.inflight.turn import Turn
from turnstile.tokens import PieceCache
from turnstile.vocabulary import Vocabulary
from turnstile_vllm.marked import MarkedPrompts

logger = logging.getLogger(__name__)

Tokenize = Callable[[dict[str, Any], TokenizeParams], Awaitable[dict[str, Any]]]

_PLAIN = TokenizeParams(max_total_tokens=None, add_special_tokens=False)
_SHORT = 512
"""A text of up to this many characters is tokenized directly, which beats the cache and the thread."""
_SLICE = 2**16
_SLICE_ERROR = 64
"""An upper bound on the tokens that slicing a text at one place adds to its count."""
_LONG_CHARACTERS_PER_TOKEN = 16
"""Ordinary text has fewer characters than this for each token."""


class Tokenizing:
    def __init__(self, renderer: BaseRenderer[Any], context: int) -> None:
        self._tokenizer: Any = renderer.tokenizer
        self._tokenize: Tokenize = renderer.tokenize_prompt_async  # type: ignore[assignment]
        self._marked = MarkedPrompts(renderer)
        self._context = context
        self._cache: PieceCache | None = None

    async def cache_pieces(self, profile: Profile, vocabulary: Vocabulary, size: int) -> None:
        """Turn the cache on. It splits a prompt before each of the profile's markers, where that is safe."""
        if not size:
            return
        flags = getattr(self._tokenizer, "added_tokens_decoder", {})
        candidates = {
            marker: id_
            for marker in (*profile.leftovers, *profile.boundaries)
            if (id_ := vocabulary.id_of(marker)) is not None
            and id_ in flags
            and not (flags[id_].lstrip or flags[id_].single_word or flags[id_].normalized)
            and not marker[0].isspace()
        }
        split_at = {
            marker: id_
            for marker, id_ in candidates.items()
            if await PieceCache({marker: id_}, self._encode, size).is_exact()
        }
        terminator = profile.layout.terminator
        # If the terminator also ends the user's messages, it alone gives one piece for each message.
        # Splitting before the openers too would only double the number of pieces.
        if terminator in split_at and terminator in profile.layout.prompt:
            split_at = {
                marker: id_ for marker, id_ in split_at.items() if marker in (terminator, *profile.leftovers)
            }
        if split_at:
            self._cache = PieceCache(split_at, self._encode, size, vocabulary.added.values())
        else:
            logger.info("This tokenizer has no safe place to split a prompt, so each is tokenized whole.")

    async def encode(self, text: str, turn: Turn) -> list[int]:
        """The ids of `text`.

        Marks are safe in the cache: it never splits at a marked spelling, and a piece's marks are part of its
        key.
        """
        await self.refuse_if_too_long(text)
        if self._cache and turn.owner is not None and len(text) > _SHORT:
            return await self._cache.encode(text, (turn.owner, turn.options.cache_salt))
        return await self._encode(text)

    async def _encode(self, text: str) -> list[int]:
        if MARK in text:
            return await self._marked.encode(text)
        if len(text) <= _SHORT:
            return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])
        ids: list[int] = (await self._tokenize({"prompt": text}, _PLAIN))["prompt_token_ids"]
        return ids

    def is_very_long(self, characters: int) -> bool:
        return characters > max(self._context * _LONG_CHARACTERS_PER_TOKEN, 4 * _SLICE)

    async def refuse_if_too_long(self, text: str) -> None:
        """Raise `ContextFull` if a very long text cannot fit, without tokenizing all of it.

        It is tokenized in slices, so that other requests can use the renderer's thread between them.
        """
        if not self.is_very_long(len(text)):
            return
        mark_length = len(MARK) if MARK in text else 0  # Each token has at most one mark.
        least = len(text) // (self._tokenizer.max_chars_per_token + mark_length)
        counted = 0
        for start in range(0, len(text), _SLICE):
            if max(least, counted) >= self._context:
                raise ContextFull(self._context, max(least, counted), exact=False)
            counted += len(await self._encode(text[start : start + _SLICE])) - _SLICE_ERROR

    async def tokenize(
        self, turn: Turn | None, tokenize: Tokenize, prompt: dict[str, Any], params: TokenizeParams
    ) -> Any:
        if (
            turn is None
            or turn.api.row.has_own_limit
            or self._tokenizer is None
            or "encoder_prompt" in prompt
        ):
            return await tokenize(await self._marked.for_vllm(prompt, params), params)
        if turn.options.truncate:
            # Ours has been applied, and vLLM's could keep only part of a message.
            params = replace(params, truncate_prompt_tokens=None)
        text = prompt.get("prompt")
        bos = getattr(self._tokenizer, "bos_token", None)
        if turn.api.row.adds_second_bos and text and bos and text.startswith(bos):
            params = replace(params, add_special_tokens=False)
        if params.truncate_prompt_tokens is not None or "prompt_embeds" in prompt:
            return await tokenize(await self._marked.for_vllm(prompt, params), params)

        if text and "prompt_token_ids" not in prompt:
            if prompt.keys() == {"prompt"} and self._is_plain(params):
                prompt = {**prompt, "prompt_token_ids": await self.encode(text, turn)}
            else:
                await self.refuse_if_too_long(text)
        # Without a limit, vLLM tokenizes the whole text, so that a refusal can give the true count.
        params = replace(params, max_total_tokens=None)
        tokenized = await tokenize(await self._marked.for_vllm(prompt, params), params)
        if (count := len(tokenized["prompt_token_ids"])) >= self._context and turn.api.row.must_fit:
            raise ContextFull(self._context, count)
        return tokenized

    def _is_plain(self, params: TokenizeParams) -> bool:
        adds = params.add_special_tokens and self._adds_tokens
        return not (adds or params.do_lower_case or params.return_token_offsets)

    @cached_property
    def _adds_tokens(self) -> bool:
        plain, full = (self._tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        return bool(plain != full)
