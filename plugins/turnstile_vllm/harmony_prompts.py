"""The hooks that build a prompt for gpt-oss, which vLLM renders with Harmony and not with a template."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import openai_harmony as harmony
from vllm.entrypoints.openai.parser.harmony_utils import auto_drop_analysis_messages

from turnstile.errors import ContextFull
from turnstile.history.messages import INSTRUCTIONS, Message
from turnstile.history.truncation import shorten
from turnstile.inflight.turn import Turn

T = TypeVar("T")
Render = Callable[[list[harmony.Message]], list[int]]

_NEXT_REPLY = len(("<|end|>", "<|start|>", "assistant"))
"""How many tokens follow the text of a prompt's last message."""


class HarmonyPrompts:
    def __init__(self, context: int) -> None:
        self._context = context

    def render(self, turn: Turn, render: Render, messages: list[harmony.Message]) -> list[int]:
        if window := turn.options.window(self._context):
            measure = _Lengths(render, self._context).measure
            shortened = _at_once(shorten([_as_chat(message) for message in messages], window, measure))
            turn.take_shortened(shortened)
            messages = [message["harmony"] for message in shortened.messages]
        ids = render(messages)
        if turn.api.row.takes_prefill and messages[-1].channel == "final":
            ids = ids[:-_NEXT_REPLY]
        if turn.api.row.must_fit and len(ids) >= self._context:
            raise ContextFull(self._context, len(ids))
        return ids

    def render_response(
        self, turn: Turn, render: Callable[..., Any], *args: Any, tok_params: object = None, **kwargs: Any
    ) -> Any:
        """Without `tok_params`, vLLM neither truncates nor refuses the prompt. Our `render` does both."""
        return render(*args, **kwargs)


class _Lengths:
    """Measures prompts. Harmony renders each message alone, so we cache their lengths and add them."""

    def __init__(self, render: Render, context: int) -> None:
        self._render = render
        self._context = context
        self._header = len(render([]))
        self._known: dict[int, int] = {}

    async def measure(self, messages: Sequence[Message]) -> int:
        # The system message changes if the developer message offers tools, so the two are rendered together.
        length = len(self._render([one["harmony"] for one in messages if one["role"] in INSTRUCTIONS]))
        others = [one["harmony"] for one in messages if one["role"] not in INSTRUCTIONS]
        for message in reversed(auto_drop_analysis_messages(others)):
            if length > self._context:
                break
            if id(message) not in self._known:
                self._known[id(message)] = len(self._render([message])) - self._header
            length += self._known[id(message)]
        return length


def _as_chat(message: harmony.Message) -> Message:
    """A chat message with the fields that truncation reads, and the original under `harmony`."""
    text = "".join(part.text for part in message.content if isinstance(part, harmony.TextContent))
    field = "reasoning" if message.channel == "analysis" else "content"
    return {"role": message.author.role.value, field: text, "harmony": message}


def _at_once(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends. We cannot await it, because vLLM's caller is not async."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("The coroutine waited.")
