"""Adapting vLLM's responses, items and events before they are sent to the client."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, model_serializer
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from turnstile.api.open_responses import conforming_event, conforming_response
from turnstile.inflight.turn import Turn
from turnstile.sessions.holders import held_id


class _Response(ResponsesResponse):
    @model_serializer(mode="wrap")
    def _conform(self, serialize: Callable[[Any], Any]) -> Any:
        return conforming_response(serialize(self))


class _Event(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_serializer(mode="wrap")
    def _conform(self, serialize: Callable[[Any], Any]) -> Any:
        return conforming_event(serialize(self))


def outgoing_response(response: ResponsesResponse) -> ResponsesResponse:
    return response if isinstance(response, _Response) else _Response.model_construct(**dict(response))


def outgoing_event(turn: Turn, event: Any) -> Any:
    """The event as it is sent. A plain delta stays in vLLM's own class, which is quicker to serialise."""
    fields = vars(event)
    if "item_id" in fields:
        event.item_id = held_id(event.item_id, turn.holder)
    elif "item" in fields:
        complete_item(turn, event.item)
    return event if "delta" in fields and not fields.get("logprobs") else _Event(**dict(event))


def outgoing_failure(response: Mapping[str, Any], number: int) -> Any:
    """A `response.failed` event, for which vLLM has no class."""
    return _Event.model_validate({"type": "response.failed", "sequence_number": number, "response": response})


def complete_item(turn: Turn, item: Any) -> None:
    """Give an item its final id and, for reasoning, its status and `encrypted_content`.

    The item is changed in place, because a stream's final response holds the same objects as its events.
    """
    item.id = held_id(item.id, turn.holder)
    if item.type == "reasoning":
        item.status = item.status or "completed"
        if turn.seal and item.content and not item.encrypted_content:
            item.encrypted_content = turn.seal.sealed("".join(part.text for part in item.content))
