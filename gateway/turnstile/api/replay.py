"""The events that a finished response would have streamed, in which each text comes as one delta."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from turnstile.sessions.events import Event
from turnstile.sessions.items import Item
from turnstile.sessions.progress import Progress

LAST_EVENTS = {
    "completed": "response.completed",
    "failed": "response.failed",
    "incomplete": "response.incomplete",
    "cancelled": "response.incomplete",
}
"""By the response's status."""

_TEXTS = ("output_text", "reasoning_text")


def as_sent(events: Iterable[Event]) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def replayed(response: Mapping[str, Any], sent: Progress | None = None, first: int = 0) -> list[Event]:
    """They are numbered from `first`. If a stream broke off there, they add to what it had `sent`."""
    events: list[Event] = []
    if first == 0:
        begun = {**response, "status": "in_progress", "output": []}
        begun |= dict.fromkeys(("usage", "error", "incomplete_details", "completed_at"))
        events += [{"type": f"response.{state}", "response": begun} for state in ("created", "in_progress")]
    sent = sent or Progress()
    for index, item in enumerate(response["output"]):
        begun_item = sent.items.get(index)
        if index not in sent.done and (begun_item or item)["type"] == item["type"]:
            rest = _item_events(item, begun_item, has_part=index in sent.with_part)
            events += [{**event, "output_index": index} for event in rest]
    events.append({"type": LAST_EVENTS[response["status"]], "response": response})
    return [{**event, "sequence_number": number} for number, event in enumerate(events, first)]


def _item_events(item: Item, begun: Item | None, *, has_part: bool) -> Iterator[Event]:
    """`begun` is as much of the item as has been sent."""
    is_call = item["type"] == "function_call"
    if begun is None:
        empty: Event = {"arguments": ""} if is_call else {"content": []} if item.get("content") else {}
        begun = {**item, **empty, "status": "in_progress"}
        yield {"type": "response.output_item.added", "item": begun}
    item = {**item, **{name: begun[name] for name in ("id", "call_id") if name in begun}}
    within = {"item_id": item["id"]}
    if is_call:
        arguments, kind = item["arguments"], "response.function_call_arguments"
        if rest := _rest(arguments, begun.get("arguments") or ""):
            yield {"type": f"{kind}.delta", "delta": rest, **within}
        yield {"type": f"{kind}.done", "name": item["name"], "arguments": arguments, **within}
    had = "".join(part.get("text", "") for part in begun.get("content") or ()) if has_part else None
    for index, part in enumerate(item.get("content") or ()):
        if part["type"] in _TEXTS:
            for event in _part_events(part, None if index else had):
                yield {**event, **within, "content_index": index}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Mapping[str, Any], had: str | None) -> Iterator[Event]:
    text = f"response.{part['type']}"
    logprobs = {"logprobs": part.get("logprobs") or []} if part["type"] == "output_text" else {}
    if had is None:
        yield {"type": "response.content_part.added", "part": {**part, "text": ""}}
        yield {"type": f"{text}.delta", "delta": part["text"], **logprobs}
    elif rest := _rest(part["text"], had):
        yield {"type": f"{text}.delta", "delta": rest, **{name: [] for name in logprobs}}
    yield {"type": f"{text}.done", "text": part["text"], **logprobs}
    yield {"type": "response.content_part.done", "part": part}


def _rest(whole: str, sent: str) -> str:
    """A parser may strip a whole text, and not a streamed one."""
    if not whole.startswith(sent):
        sent = sent.lstrip()
    return whole[len(sent) :] if whole.startswith(sent) else ""
