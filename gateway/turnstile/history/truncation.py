"""Dropping the oldest turns of a conversation that no longer fits the context.

Dropping one turn at a time would change the start of every prompt, and with it lose the whole
prefix cache on every turn. So a conversation is cut only at marks about a quarter of a context
apart. The marks are measured from its start, so they stay put as it grows, whatever budget each
reply has, and every replica finds the same ones with no state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from turnstile.errors import ContextFull
from turnstile.history.messages import INSTRUCTIONS, Message, text_of
from turnstile.history.template import Template

_BYTES_PER_MESSAGE = 20  # Its header and closer.
_BYTES_PER_TOKEN = 4
_MARKS_PER_CONTEXT = (4, 16)
"""The second serves where the first leaves next to nothing, as in text that takes a token a byte."""


@dataclass(frozen=True, slots=True)
class Window:
    context: int
    max_tokens: int | None

    @property
    def room(self) -> int:
        """How long the prompt may be. The reply gets what it asks for, up to half the context."""
        return self.context - min(self.max_tokens or self.context // 4, self.context // 2)


async def fit(
    messages: Sequence[Message], window: Window, template: Template
) -> tuple[Sequence[Message], int]:
    """The messages that fit, and how many turns went. Instructions and the last turn always stay.

    A turn runs from a user's message to the next, so a tool call goes with its result.
    """
    starts = _turn_starts(messages)

    def without(turns: int) -> Sequence[Message]:
        cut = starts[turns] if turns else 0
        return [*(message for message in messages[:cut] if message["role"] in INSTRUCTIONS), *messages[cut:]]

    dropped = len(starts) - 1
    for parts in _MARKS_PER_CONTEXT:
        kept = 0
        # From the newest mark backwards, so that the work depends on the context and not on the history.
        for mark in reversed(_marks(messages, starts, window.context * _BYTES_PER_TOKEN // parts)):
            if (length := await _length(without(mark), window, template)) > window.room:
                break
            dropped, kept = mark, length
        if dropped == 0 or kept >= window.room // 4:
            break
    return without(dropped), dropped


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    roles = [message["role"] for message in messages]
    # Anthropic's clients send a user's text along with tool results; it belongs to the same turn.
    asks = [
        at
        for at, role in enumerate(roles)
        if role == "user" and roles[at - 1 : at] not in (["user"], ["tool"])
    ]
    return [0, *asks[1:]]


def _marks(messages: Sequence[Message], starts: Sequence[int], step: int) -> list[int]:
    marks, size = [0], 0
    for turn, (start, end) in enumerate(pairwise(starts), 1):
        for message in messages[start:end]:
            if message["role"] not in INSTRUCTIONS:
                text = text_of(message) + str(message.get("tool_calls") or "")
                size += len(text.encode(errors="replace")) + _BYTES_PER_MESSAGE
        if size >= step:
            marks.append(turn)
            size = 0
    return marks


async def _length(messages: Sequence[Message], window: Window, template: Template) -> int:
    text = await template.render(messages)
    try:
        # What the template refuses is left whole, for vLLM to say why.
        return 0 if text is None else len(await template.encode(text))
    except ContextFull:
        return window.context + 1
