"""A stored response as a stream of events, in which each text comes as one delta."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from itertools import count
from typing import Any

from turnstile.api.errors import error_event
from turnstile.errors import Refusal
from turnstile.sessions.responses import RUNNING

Event = dict[str, Any]

_LAST = {"completed": "response.completed", "failed": "response.failed"}
_TEXTS = ("output_text", "reasoning_text")
_POLL = 0.25


async def replayed(
    response: Mapping[str, Any], fetch: Callable[[], Awaitable[Mapping[str, Any]]]
) -> AsyncIterator[str]:
    """A background response's events are not stored, so one that is still running is polled to its end."""
    numbers = count()

    def sent(event: Event) -> str:
        return f"event: {event['type']}\ndata: {json.dumps({**event, 'sequence_number': next(numbers)})}\n\n"

    begun = {**response, "status": "in_progress", "output": []}
    begun |= dict.fromkeys(("usage", "error", "incomplete_details"))
    yield sent({"type": "response.created", "response": begun})
    yield sent({"type": "response.in_progress", "response": begun})
    try:
        while response["status"] in RUNNING:
            yield ": keep-alive\n\n"
            await asyncio.sleep(_POLL)
            response = await fetch()
    except Refusal as refusal:
        yield sent(error_event(refusal))
        return
    for index, item in enumerate(response["output"]):
        for event in _item_events(item):
            yield sent({**event, "output_index": index})
    yield sent({"type": _LAST.get(response["status"], "response.incomplete"), "response": response})


def _item_events(item: Mapping[str, Any]) -> Iterator[Event]:
    is_call, within = item["type"] == "function_call", {"item_id": item["id"]}
    empty: Event = {"arguments": ""} if is_call else {"content": []} if item.get("content") else {}
    yield {"type": "response.output_item.added", "item": {**item, **empty, "status": "in_progress"}}
    if is_call:
        arguments, kind = item["arguments"], "response.function_call_arguments"
        yield {"type": f"{kind}.delta", "delta": arguments, **within}
        yield {"type": f"{kind}.done", "name": item["name"], "arguments": arguments, **within}
    for index, part in enumerate(item.get("content") or ()):
        if part["type"] in _TEXTS:
            for event in _part_events(part):
                yield {**event, **within, "content_index": index}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Mapping[str, Any]) -> Iterator[Event]:
    text = f"response.{part['type']}"
    logprobs = {"logprobs": part.get("logprobs") or []} if part["type"] == "output_text" else {}
    yield {"type": "response.content_part.added", "part": {**part, "text": ""}}
    yield {"type": f"{text}.delta", "delta": part["text"], **logprobs}
    yield {"type": f"{text}.done", "text": part["text"], **logprobs}
    yield {"type": "response.content_part.done", "part": part}
