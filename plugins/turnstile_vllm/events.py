"""Correcting a response's stream of events, so that it ends as the unstreamed response would."""

import logging
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.protocol import ResponseIncompleteEvent
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from turnstile.api.errors import error_event
from turnstile.errors import Refusal, ServerError
from turnstile.inflight.turn import Turn
from turnstile.sessions.responses import failed
from turnstile.stops.endings import Cause
from turnstile_vllm.outgoing import complete_item, outgoing_event, outgoing_failure

logger = logging.getLogger(__name__)

Events = AsyncGenerator[Any, None]
LastIsCut = Callable[[Sequence[Any]], bool]

_ITEM_DONE = "response.output_item.done"


async def corrected(turn: Turn, events: Events, begin: Callable[[Any], None], is_cut: LastIsCut) -> Events:
    """vLLM's `events`, with a correct start and end.

    `begin` is called with the response in each of the first two events. `is_cut` says whether the last of a
    list of items was cut.
    """
    sent = 0
    items: list[Any] = []
    held: list[Any] = []
    try:
        async with aclosing(events):
            async for event in events:
                if event.type == _ITEM_DONE:
                    complete_item(turn, event.item)
                    items.append(event.item)
                if sent < 2:  # `created` and `in_progress`.
                    begin(event.response)
                elif (ending := turn.choices[-1].ending) and ending.cause is not Cause.END_OF_TURN:
                    # Only the end of the stream shows which item was cut, so hold the rest back. That delays
                    # nothing, because the engine has finished.
                    held.append(event)
                    continue
                while held:  # A built-in tool has answered, and the reply goes on.
                    sent += 1
                    yield outgoing_event(turn, held.pop(0))
                sent += 1
                yield outgoing_event(turn, event)
        for event in _last_events(held, items[-1] if is_cut(items) else None):
            event.sequence_number, sent = sent, sent + 1
            yield outgoing_event(turn, event)
    except Exception as error:
        # vLLM would close the stream without a last event.
        refusal = _as_refusal(turn, error)
        await turn.fail(refusal)
        # Send both events: Codex reads the cause only from `response.failed`, and OpenAI's SDKs raise only
        # for `error`.
        if sent and turn.response:
            yield outgoing_failure(failed(turn.response, refusal), sent)
            sent += 1
        yield _error_event(refusal, sent)


def _last_events(events: Sequence[Any], cut: Any) -> Iterator[Any]:
    """The last events of a stream, corrected. `cut` is the item that was cut, or None."""
    for event in events:
        if event.type == "response.completed" and event.response.status == "cancelled":
            yield ResponseIncompleteEvent(
                type="response.incomplete", sequence_number=0, response=event.response
            )
        elif event.type == _ITEM_DONE and event.item is cut:
            yield event.model_copy(update={"item": event.item.model_copy(update={"status": "incomplete"})})
        elif not (cut and _says_it_ran(event, cut)):
            yield event


def _says_it_ran(event: Any, call: Any) -> bool:
    ran = event.type.endswith(("_call.interpreting", "_call.completed"))
    # The call's id now ends with its holder's id, and the event's `item_id` does not yet.
    return bool(ran and call.id.startswith(event.item_id))


def _as_refusal(turn: Turn, error: Exception) -> Refusal:
    """The error as a refusal, with the status and message that an unstreamed request would get."""
    while isinstance(error, ExceptionGroup):  # The sessions of built-in tools wrap errors in groups.
        error = error.exceptions[0]
    if isinstance(error, Refusal):
        return error
    reported = create_error_response(error).error
    if reported.code != HTTPStatus.INTERNAL_SERVER_ERROR:
        return Refusal(reported.message, reported.param, HTTPStatus(reported.code))
    logger.error("Response %.200r failed.", turn.id, exc_info=error)
    return ServerError()


def _error_event(refusal: Refusal, number: int) -> ResponseErrorEvent:
    return ResponseErrorEvent(**error_event(refusal), sequence_number=number)
