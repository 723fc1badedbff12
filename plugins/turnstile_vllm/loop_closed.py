"""Adding `loop_closed`, beside `stop_reason`, to a reply whose looping thought was closed."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse

from turnstile.inflight.turn import Turn

_LAST_DELTA = "event: message_delta\ndata: "


class _ClosedMessage(AnthropicMessagesResponse):
    loop_closed: bool = True


def is_closed(turn: Turn) -> bool:
    """Whether a thought was closed, on an API where all of a turn's choices make up one reply."""
    return any(choice.forced for choice in turn.choices)


def in_choice(turn: Turn, sent: Any) -> None:
    """`sent` is a finished choice of a chat completion."""
    if turn.options.closes_thoughts and turn.choices[sent.index].forced:
        sent.loop_closed = True


async def in_chunks(turn: Turn, chunks: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(chunks):
        async for chunk in chunks:
            for choice in getattr(chunk, "choices", ()):  # An error chunk has no choices.
                if choice.finish_reason:
                    in_choice(turn, choice)
            yield chunk


def in_message(turn: Turn, message: AnthropicMessagesResponse) -> AnthropicMessagesResponse:
    return _ClosedMessage.model_construct(**dict(message)) if is_closed(turn) else message


async def in_events(turn: Turn, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    async with aclosing(events):
        async for event in events:
            if event.startswith(_LAST_DELTA) and is_closed(turn):
                last = json.loads(event.removeprefix(_LAST_DELTA))
                last["delta"]["loop_closed"] = True
                yield f"{_LAST_DELTA}{json.dumps(last, separators=(',', ':'))}\n\n"
            else:
                yield event
