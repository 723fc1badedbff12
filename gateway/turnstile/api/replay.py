"""Rebuilding a stream of events from a finished response. Each text is sent as a single delta."""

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
"""The type of a stream's last event, for each status of its response."""

_TEXTS = ("output_text", "reasoning_text")
_CALLS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
"""For each type of tool call: the field that is streamed, and the prefix of its events' types."""


def as_sent(events: Iterable[Event]) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def replayed(response: Mapping[str, Any], sent: Progress | None = None, first: int = 0) -> list[Event]:
    """The events of `response`, numbered from `first`.

    To complete a stream that broke off, pass what it had `sent`. The events then hold only the remainder.
    """
    events: list[Event] = []
    if first == 0:
        begun = {**response, "status": "in_progress", "output": []}
        begun |= dict.fromkeys(("usage", "error", "incomplete_details", "completed_at"))
        events += [{"type": f"response.{state}", "response": begun} for state in ("created", "in_progress")]
    sent = sent or Progress()
    for index, item in enumerate(response["output"]):
        begun_item = sent.items.get(index)
        if not sent.is_done(index) and (begun_item or item)["type"] == item["type"]:
            events += [
                {**event, "output_index": index}
                for event in _item_events(item, begun_item)
                if "delta" in event or event.get("content_index") or (event["type"], index) not in sent.seen
            ]
    events.append({"type": LAST_EVENTS[response["status"]], "response": response})
    return [{**event, "sequence_number": number} for number, event in enumerate(events, first)]


def _item_events(item: Item, begun: Item | None) -> Iterator[Event]:
    """The events of one item. `begun` is the part that has been sent, so the deltas hold only the rest."""
    name, kind = _CALLS.get(item["type"], (None, None))
    if begun is None:
        empty: Event = {name: ""} if name else {"content": []} if item.get("content") else {}
        begun = {**item, **empty, "status": "in_progress"}
    yield {"type": "response.output_item.added", "item": begun}
    item = {**item, **{field: begun[field] for field in ("id", "call_id") if field in begun}}
    within = {"item_id": item["id"]}
    if name:
        if rest := _rest(item[name], begun.get(name) or ""):
            yield {"type": f"{kind}.delta", "delta": rest, **within}
        yield {"type": f"{kind}.done", "name": item["name"], name: item[name], **within}
    had = "".join(part.get("text", "") for part in begun.get("content") or ())
    for index, part in enumerate(item.get("content") or ()):
        if part["type"] in _TEXTS:
            for event in _part_events(part, "" if index else had):
                yield {**event, **within, "content_index": index}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Mapping[str, Any], had: str) -> Iterator[Event]:
    text = f"response.{part['type']}"
    logprobs = {"logprobs": part["logprobs"]} if part["type"] == "output_text" else {}
    no_logprobs: Event = {name: [] for name in logprobs}
    yield {"type": "response.content_part.added", "part": {**part, "text": "", **no_logprobs}}
    if rest := _rest(part["text"], had):
        yield {"type": f"{text}.delta", "delta": rest, **(no_logprobs if had else logprobs)}
    yield {"type": f"{text}.done", "text": part["text"], **logprobs}
    yield {"type": "response.content_part.done", "part": part}


def _rest(whole: str, sent: str) -> str:
    """What `whole` adds to `sent`. A parser may have stripped leading white space from `whole` alone."""
    if not whole.startswith(sent):
        sent = sent.lstrip()
    return whole[len(sent) :] if whole.startswith(sent) else ""
