"""A finished response as a stream of events, in which each text comes as one delta."""

from collections.abc import Iterator, Mapping
from typing import Any

Event = dict[str, Any]

_LAST = {"completed": "response.completed", "failed": "response.failed"}
_PARTS = {"output_text": "content_part", "reasoning_text": "reasoning_part"}


def events_of(response: Mapping[str, Any]) -> Iterator[Event]:
    for number, event in enumerate(_events(response)):
        yield {**event, "sequence_number": number}


def _events(response: Mapping[str, Any]) -> Iterator[Event]:
    begun = {**response, "status": "in_progress", "output": []}
    begun |= dict.fromkeys(("usage", "error", "incomplete_details"))
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(response["output"]):
        for event in _item_events(item):
            yield {**event, "output_index": index}
    yield {"type": _LAST.get(response["status"], "response.incomplete"), "response": response}


def _item_events(item: Mapping[str, Any]) -> Iterator[Event]:
    is_call, within = item["type"] == "function_call", {"item_id": item["id"]}
    empty: Event = {"arguments": ""} if is_call else {"content": []} if item.get("content") else {}
    yield {"type": "response.output_item.added", "item": {**item, **empty, "status": "in_progress"}}
    if is_call:
        arguments, kind = item["arguments"], "response.function_call_arguments"
        yield {"type": f"{kind}.delta", "delta": arguments, **within}
        yield {"type": f"{kind}.done", "name": item["name"], "arguments": arguments, **within}
    for index, part in enumerate(item.get("content") or ()):
        if part["type"] in _PARTS:
            for event in _part_events(part):
                yield {**event, **within, "content_index": index}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Mapping[str, Any]) -> Iterator[Event]:
    text, frame = f"response.{part['type']}", f"response.{_PARTS[part['type']]}"
    logprobs = {"logprobs": part.get("logprobs") or []} if part["type"] == "output_text" else {}
    yield {"type": f"{frame}.added", "part": {**part, "text": ""}}
    yield {"type": f"{text}.delta", "delta": part["text"], **logprobs}
    yield {"type": f"{text}.done", "text": part["text"], **logprobs}
    yield {"type": f"{frame}.done", "part": part}
