"""The hooks on the Responses API: stored history, how the reply ended, and running in the background."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent
from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import (
    ResponseCompletedEvent,
    ResponseIncompleteEvent,
    ResponsesRequest,
    ResponsesResponse,
)
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.openai.responses.utils import (
    construct_chat_messages_with_tool_call,
    should_continue_final_message,
)

from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn, current_turn
from turnstile.pacing import pause_if_many
from turnstile.sessions.items import Item, normalised, with_plain_text
from turnstile.stops.endings import Cause
from turnstile_vllm.refusals import reported
from turnstile_vllm.seams import wrap

logger = logging.getLogger(__name__)

Events = AsyncGenerator[Any, None]


class Responses:
    def __init__(self, serving: OpenAIServingResponses, gateway: Gateway) -> None:
        self._gateway = gateway
        wrap(serving, "create_responses", self._create)
        wrap(serving, "responses_full_generator", self._complete)
        wrap(serving, "responses_stream_generator", self._stream)

    async def _create(
        self, create: Callable[..., Awaitable[Any]], request: ResponsesRequest, *args: Any
    ) -> Any:
        turn = current_turn.get()
        if turn is None:
            return await create(request, *args)
        turn.id = request.request_id
        # vLLM's own store stays out of it. What the client asked for is put back by `_amend`.
        request.store, request.background, request.previous_response_id = False, False, None
        with reported():
            if turn.session:
                await pause_if_many(request.input)
                inputs = _input_items(request)
                last: Any = inputs or turn.session.history
                continues = should_continue_final_message(last) and not self._gateway.model.is_harmony
                turn.session.take(inputs, "input", continues=continues)
                if turn.session.history:
                    request.input = _as_input([*turn.session.history, *inputs])
            await pause_if_many(request.input)
            if turn.options.storage.background:
                return await self._in_background(turn, create, request, *args)
            return await create(request, *args)

    async def _in_background(
        self, turn: Turn, create: Callable[..., Awaitable[Any]], request: ResponsesRequest, *args: Any
    ) -> Any:
        """Run it as a stream that a task of ours reads, and that the client may listen in on."""
        listening, request.stream = bool(request.stream), True
        events = await create(request, *args)
        if not isinstance(events, AsyncGenerator):
            return events
        assert turn.session is not None
        created = await anext(events)
        await turn.session.announce(_dump(created.response))
        overheard: asyncio.Queue[Any] = asyncio.Queue()

        async def run() -> None:
            async for event in events:
                if listening:
                    overheard.put_nowait(event)
            overheard.put_nowait(None)

        async def listen() -> Events:
            yield created
            while event := await overheard.get():
                yield event

        turn.worker = self._gateway.spawn(run())
        return listen() if listening else created.response

    async def _complete(self, complete: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        """vLLM ends a stream through this too, just before its last event."""
        response, turn = await complete(*args, **kwargs), current_turn.get()
        if turn is None or not isinstance(response, ResponsesResponse):
            return response
        _amend(turn, response)
        choice = turn.choices[-1]
        ending = choice.ending
        response.stop_reason = ending and ending.stop_reason  # type: ignore[attr-defined]
        if response.status == "incomplete" and response.output and hasattr(response.output[-1], "status"):
            response.output[-1] = response.output[-1].model_copy(update={"status": "incomplete"})
        if ending and ending.cause is Cause.CANCELLED:
            response.status, response.incomplete_details = "cancelled", None
        final = _dump(response)
        if turn.session or turn.memory:
            reply: Any = construct_chat_messages_with_tool_call(list(response.output)) if turn.memory else []
            items = [_without_nulls(item) for item in final["output"]]
            with reported():
                await self._gateway.commit(turn, choice, reply or [{"role": "assistant"}], items, final)
        turn.response = final
        turn.done.set()
        return response

    def _stream(self, stream: Callable[..., Events], *args: Any, **kwargs: Any) -> Events:
        events, turn = stream(*args, **kwargs), current_turn.get()
        return _amended(turn, events) if turn else events


async def _amended(turn: Turn, events: Events) -> Events:
    number = -1
    try:
        async with aclosing(events):
            async for event in events:
                number = event.sequence_number
                if number < 2:  # `created` and `in_progress`.
                    _amend(turn, event.response)
                    turn.response = _dump(event.response)
                elif isinstance(event, ResponseCompletedEvent) and event.response.status == "cancelled":
                    event = ResponseIncompleteEvent(
                        type="response.incomplete", sequence_number=number, response=event.response
                    )
                yield event
    except Exception as error:
        # vLLM would break the stream off with no last event.
        if not isinstance(error, Refusal):
            logger.exception("Response %r failed.", turn.id)
        message = (
            str(error) if isinstance(error, Refusal) else "The server failed while it ran this response."
        )
        event = ResponseErrorEvent(
            type="error", code="server_error", message=message, sequence_number=number + 1
        )
        # OpenAI's SDKs raise only for an event with this key.
        yield event.model_copy(update={"error": {"code": event.code, "message": message}})


def _amend(turn: Turn, response: Any) -> None:
    storage = turn.options.storage
    response.store, response.background = storage.store, storage.background
    response.previous_response_id = storage.previous_response_id
    if storage.conversation:
        response.conversation = {"id": storage.conversation}
    if turn.dropped_turns is not None:
        response.dropped_turns = turn.dropped_turns


def _input_items(request: ResponsesRequest) -> list[Item]:
    if isinstance(request.input, str):
        return [normalised({"role": "user", "content": request.input}, "input")]
    return [
        normalised(_dump(item) if isinstance(item, BaseModel) else item, "input") for item in request.input
    ]


def _as_input(items: list[Item]) -> Any:
    """Stored items were validated on the way in, and need only the types that vLLM tells them apart by."""
    plain = list(map(with_plain_text, items))  # Mistral's tokenizer cannot read this API's parts.
    return ResponsesRequest.input_item_parsing({"input": plain})["input"]  # type: ignore[operator]


def _dump(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True)


def _without_nulls(item: Item) -> Item:
    return {key: value for key, value in item.items() if value is not None}
