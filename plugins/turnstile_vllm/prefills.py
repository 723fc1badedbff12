"""Continuing a last assistant message, which Anthropic's API calls a prefill."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from uuid import uuid4

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser.abstract_parser import Parser
from vllm.parser.harmony import HarmonyParser
from vllm.renderers import ChatParams

from turnstile.errors import Refusal
from turnstile.history.messages import Message, has_media, parts_of, text_of
from turnstile.inflight.turn import Turn
from turnstile_vllm.escaping import Rendered, RenderMessages
from turnstile_vllm.messages import readable

_IS_PREFILL = uuid4().hex
"""The key that flags a message as a prefill. It is random, so that no caller can send it."""

_OPENS, _CLOSES = r"<[\w:]*think>", r"</[\w:]*think>"
_OPENING, _CLOSING = re.compile(rf"\s*{_OPENS}"), re.compile(_CLOSES)
_EMPTY_THOUGHT_AT_END = re.compile(rf"{_OPENS}\s*({_CLOSES}\s*)?$")


class Prefills:
    def convert(
        self, turn: Turn, convert: Callable[..., ChatCompletionRequest], anthropic: Any, messages: list[Any]
    ) -> ChatCompletionRequest:
        if not (messages and _is_prefill(messages[-1])):
            return convert(anthropic, messages)
        *earlier, prefill = messages
        # Anthropic's API joins consecutive messages of the same role.
        while earlier and _is_prefill(earlier[-1]):
            prefill = _as_one(earlier.pop(), prefill)
        if not (text := text_of(prefill)).strip():  # An empty prefill has nothing to continue.
            return convert(anthropic, earlier or messages)
        if (config := getattr(anthropic, "output_config", None)) and config.format:
            raise Refusal(
                "`output_config.format` is for a whole reply, and cannot go with a last assistant message.",
                "output_config",
            )
        request = convert(anthropic, [*earlier, {**prefill, "content": text}])
        request.continue_final_message, request.add_generation_prompt = True, False
        last: Any = request.messages[-1]
        last[_IS_PREFILL] = True
        return request


def _is_prefill(message: Message) -> bool:
    """Only a message of plain text can be continued. A template would lose any calls or images after it."""
    return message["role"] == "assistant" and not (message.get("tool_calls") or has_media([message]))


def _as_one(first: Message, second: Message) -> Message:
    return {**second, **first, "content": [*parts_of(first), *parts_of(second)]}


async def render_prefilled(
    render: RenderMessages, messages: Sequence[Message], params: ChatParams
) -> Rendered:
    """Like `render`, except that a prefill with thought tags is appended verbatim to the generation prompt.

    A reasoning model's template would take such a message apart, or put a thought of its own before it.
    """
    text = text_of(messages[-1]) if len(messages) > 1 and _IS_PREFILL in messages[-1] else ""
    if (opens := _OPENING.match(text)) or _CLOSING.search(text):
        afresh = {"add_generation_prompt": True, "continue_final_message": False}
        conversation, prompt = await render(
            messages[:-1], replace(params, chat_template_kwargs=params.chat_template_kwargs | afresh)
        )
        if "prompt_token_ids" not in prompt:
            start = _EMPTY_THOUGHT_AT_END.sub("", prompt["prompt"]) if opens else prompt["prompt"]
            return conversation, {**prompt, "prompt": start + text}
    return await render(messages, params)


def after_prefill(parser: Parser, request: ChatCompletionRequest) -> Any:
    """A parser for what follows a prefill. vLLM's parsers expect a reply to start with a thought."""
    if isinstance(parser, HarmonyParser):
        parser.process_chunk(get_encoding().encode("<|channel|>final<|message|>", allowed_special="all"))
        return parser
    thoughts = parser.reasoning_parser
    if thoughts is None or not (end := thoughts.reasoning_end_str):
        return parser
    since_a_thought = text_of(readable(request.messages[-1:])[0]).rpartition(end)[2]
    if thoughts.reasoning_start_str and thoughts.reasoning_start_str in since_a_thought:
        return parser  # The prefill ends inside a thought, which the model continues.
    return _Answering(parser, end)


class _Answering:
    """Wraps a parser, and makes it see the reasoning as finished. Few templates show that in the prompt."""

    reasoning_parser = None
    """With None, vLLM expects no reasoning in the engine, and the caller's stops fire at once."""

    def __init__(self, parser: Parser, end: str) -> None:
        self._parser = parser
        self._end = end
        self._end_ids: list[int] = parser.model_tokenizer.encode(end, add_special_tokens=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def parse(
        self, text: str, request: Any, enable_auto_tools: bool, model_output_token_ids: Sequence[int]
    ) -> Any:
        """Some parsers ignore the prompt here. If one finds a thought, parse again after an end marker."""
        reasoning, content, calls = self._parser.parse(
            text, request, enable_auto_tools, model_output_token_ids
        )
        if reasoning:
            ids = [*self._end_ids, *model_output_token_ids]
            _, content, calls = self._parser.parse(self._end + text, request, enable_auto_tools, ids)
        return None, content, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None,
        finished: bool,
    ) -> DeltaMessage | None:
        """A parser reads the prompt only to see whether it ends a thought, so give it just the end marker."""
        return self._parser.parse_delta(
            delta_text, delta_token_ids, request, self._end_ids, finished=finished
        )

    def count_reasoning_tokens(self, ids: Sequence[int]) -> int:
        return 0
