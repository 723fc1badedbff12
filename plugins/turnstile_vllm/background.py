"""Running a response in the background."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing
from typing import Any

from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from turnstile.api.replay import LAST_EVENTS
from turnstile.errors import ServerError
from turnstile.inflight.turn import Turn
from turnstile_vllm.events import Events
from turnstile_vllm.outgoing import outgoing_response


async def in_background(
    turn: Turn, create: Callable[..., Awaitable[Any]], request: ResponsesRequest, *args: Any
) -> Any:
    """Run the response as a stream, which a task of ours reads and logs.

    A client that asked for a stream is sent the same events for as long as it stays connected.
    """
    listening, request.stream = bool(request.stream), True
    events = await create(request, *args)
    if not isinstance(events, AsyncGenerator):
        return events
    unsent: asyncio.Queue[Any] = asyncio.Queue()

    async def run() -> None:
        # This one task reads the whole stream, because a built-in tool's session must end in the task that
        # began it.
        try:
            async with aclosing(events):
                created = await anext(events)
                if await turn.announce():
                    assert turn.session is not None
                    with closing(turn.session.log()) as log:
                        log.add(_as_logged(created))
                        unsent.put_nowait(created)
                        async for event in events:
                            log.add(_as_logged(event))
                            if listening:
                                unsent.put_nowait(event)
        finally:
            unsent.put_nowait(None)

    async def listen(event: Any) -> Events:
        nonlocal listening
        try:
            while event:
                yield event
                event = await unsent.get()
        finally:
            listening = False

    turn.detach(run())
    if (created := await unsent.get()) is None:
        raise turn.refusal or ServerError()
    return listen(created) if listening else outgoing_response(created.response)


def _as_logged(event: BaseModel) -> str:
    """The event's JSON for the log.

    The last event is logged without its response. A replay takes that from the store, so that it does not
    show items that have been deleted since.
    """
    is_last = getattr(event, "type", None) in LAST_EVENTS.values()
    return event.model_dump_json(by_alias=True, exclude={"response"} if is_last else None)
