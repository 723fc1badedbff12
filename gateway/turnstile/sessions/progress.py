"""The output of a response so far, put together from its events."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from turnstile.sessions.events import Event
from turnstile.sessions.items import Item

_FIELDS = {
    "response.function_call_arguments.delta": "arguments",
    "response.mcp_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
    "response.code_interpreter_call_code.delta": "code",
}
_PARTS = {
    "response.output_text.delta": "output_text",
    "response.reasoning_text.delta": "reasoning_text",
    "response.reasoning.delta": "reasoning_text",
}


@dataclass(slots=True)
class Progress:
    """The output items so far. An item is replaced and never mutated, so earlier results stay valid."""

    items: dict[int, Item] = field(default_factory=dict)
    """The items by their `output_index`."""
    seen: set[tuple[str, int]] = field(default_factory=set)
    """The type and the `output_index` of each event so far."""

    def copy(self) -> "Progress":
        return Progress(dict(self.items), set(self.seen))

    def is_done(self, index: int) -> bool:
        return ("response.output_item.done", index) in self.seen

    def take(self, events: Iterable[Event]) -> None:
        for (kind, index), group in groupby(
            events, lambda event: (event["type"], event.get("output_index", 0))
        ):
            run = list(group)
            self.seen.add((kind, index))
            if kind in ("response.output_item.added", "response.output_item.done"):
                self.items[index] = run[-1]["item"]
            elif index in self.items and (kind in _FIELDS or kind in _PARTS):
                self.items[index] = _extended(self.items[index], kind, "".join(one["delta"] for one in run))

    def output(self, status: str) -> list[Item]:
        """The items, in which each one that is not done yet has this `status`."""
        return [
            item if self.is_done(index) else {**item, "status": status} for index, item in self.items.items()
        ]


def _extended(item: Item, kind: str, text: str) -> Item:
    if name := _FIELDS.get(kind):
        return {**item, name: (item.get(name) or "") + text}
    empty: Item = {"type": _PARTS[kind], "text": ""}
    if empty["type"] == "output_text":
        empty |= {"annotations": [], "logprobs": []}
    *parts, last = item.get("content") or [empty]
    return {**item, "content": [*parts, {**last, "text": last["text"] + text}]}
