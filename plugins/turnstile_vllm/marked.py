"""Tokenizing a prompt that holds marks. We honour the same options as vLLM does when it tokenizes."""

from functools import cached_property
from typing import Any

from vllm.renderers import BaseRenderer, TokenizeParams
from vllm.utils.async_utils import make_async

from turnstile.escaping.marks import MARK, unmarked
from turnstile.escaping.stretches import Stretches, within


class MarkedPrompts:
    def __init__(self, renderer: BaseRenderer[Any]) -> None:
        self._tokenizer: Any = renderer.tokenizer
        self._executor = renderer._executor
        # With this flag vLLM lets `apply_chat_template` tokenize a chat, which adds no BOS or EOS.
        self._never_adds = renderer.model_config.enable_prompt_embeds

    async def encode(self, text: str) -> list[int]:
        return (await make_async(self._stretches.tokenize, self._executor)(text)).ids

    async def for_vllm(self, prompt: dict[str, Any], params: TokenizeParams) -> dict[str, Any]:
        """Remove a prompt's marks and give it its ids. A prompt with no marks is returned as it is.

        vLLM must never see a mark. Nor may it tokenize the unmarked text, in which it would find control
        tokens.
        """
        if MARK not in (text := prompt.get("prompt") or ""):
            return prompt
        if "prompt_token_ids" in prompt:
            return prompt | {"prompt": await make_async(unmarked, self._executor)(text)}
        offsets = params.return_token_offsets and self._tokenizer.is_fast and prompt.keys() == {"prompt"}
        return prompt | await make_async(self._tokenize, self._executor)(text, params, offsets)

    def _tokenize(self, text: str, params: TokenizeParams, offsets: bool) -> dict[str, Any]:
        room = params.truncate_prompt_tokens
        if room is not None and room < 0:
            room = params.max_truncation_tokens
        from_end = room is not None and (params.truncation_side or self._tokenizer.truncation_side) == "left"
        if params.max_total_tokens is not None:
            text = within(text, params.max_total_tokens, from_end=from_end)
        tokenized = self._stretches.tokenize(text, offsets=offsets)

        before, after = self._added if params.add_special_tokens and not self._never_adds else ([], [])
        kept = slice(None)
        if room is not None and params.truncation_side is None:
            # If no side is named, the tokenizer truncates and keeps its BOS and EOS, so we do the same. If
            # one is named, vLLM truncates the ids later.
            length = max(room - len(before + after), 0)
            kept = slice(max(len(tokenized.ids) - length, 0), None) if from_end else slice(length)
        fields = {"prompt": unmarked(text), "prompt_token_ids": before + tokenized.ids[kept] + after}
        if offsets:
            nowhere = [(0, 0)]
            spans = nowhere * len(before) + tokenized.offsets[kept] + nowhere * len(after)
            return fields | {"prompt_token_offsets": spans}
        return fields

    @cached_property
    def _stretches(self) -> Stretches:
        return Stretches(self._tokenizer)

    @cached_property
    def _added(self) -> tuple[list[int], list[int]]:
        """What `add_special_tokens` puts before a text, and after it."""
        plain, full = (self._tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        start = full.index(plain[0])
        return full[:start], full[start + len(plain) :]
