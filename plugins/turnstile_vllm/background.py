"""Running a response in the background."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from turnstile.errors import Failure
from turnstile.inflight.turn import Turn
from turnstile_vllm.events import Events


async def in_background(
    turn: Turn, create: Callable[..., Awaitable[Any]], request: ResponsesRequest, *args: Any
) -> Any:
    """Run it as a stream that a task of ours reads, and that the client may listen in on."""
    listening, request.stream = bool(request.stream), True
    events = await create(request, *args)
    if not isinstance(events, AsyncGenerator):
        return events
    unheard: asyncio.Queue[Any] = asyncio.Queue()

    async def run() -> None:
        # All of it is read here, because a built-in tool's session must end in the task that began it.
        try:
            async with aclosing(events):
                created = await anext(events)
                if await turn.announce():
                    unheard.put_nowait(created)
                    async for event in events:
                        if listening:
                            unheard.put_nowait(event)
        finally:
            unheard.put_nowait(None)

    async def listen(event: Any) -> Events:
        while event:
            yield event
            event = await unheard.get()

    turn.detach(run())
    if (created := await unheard.get()) is None:
        raise turn.refusal or Failure()
    return listen(created) if listening else created.response
