"""The hooks on the Responses API: adding a stored history, and reporting and committing the reply."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.openai.responses.utils import (
    construct_chat_messages_with_tool_call,
    should_continue_final_message,
)

from turnstile.api.open_responses import conforming_response
from turnstile.history.policy import Policy
from turnstile.inflight.turn import Turn
from turnstile.model import Model
from turnstile.pacing import pause_if_many
from turnstile.sessions.continuation import without_empty_replies
from turnstile.sessions.items import Item, as_stored, for_a_prompt, normalised
from turnstile.sessions.resent import without_repeats
from turnstile.stops.endings import Cause
from turnstile_vllm.background import in_background
from turnstile_vllm.calls import Calls
from turnstile_vllm.events import Events, corrected
from turnstile_vllm.inputs import as_input, items_in, read_whole, refuse_unread
from turnstile_vllm.loop_closed import is_closed
from turnstile_vllm.outgoing import complete_item, outgoing_response
from turnstile_vllm.surrogates import restore_escapes

_UNFINISHED = ("in_progress", "incomplete")


class ResponseHooks:
    def __init__(self, model: Model, calls: Calls) -> None:
        self._model = model
        self._calls = calls

    async def create(
        self, turn: Turn, create: Callable[..., Awaitable[Any]], request: ResponsesRequest, *args: Any
    ) -> Any:
        turn.begin(request.request_id)
        refuse_unread(request)
        # Turn off vLLM's own store. `_amend` puts the client's values back into the response.
        request.store, request.background, request.previous_response_id = False, False, None
        harmony = self._model.is_harmony
        if turn.session:
            await turn.session.reserve(request.request_id)
        await pause_if_many(request.input)
        if turn.session and (whole := self._after_history(turn, request, turn.session.history)) is not None:
            request.input = as_input(whole, harmony=harmony)
        elif isinstance(request.input, list):
            request.input = read_whole(request.input, harmony=harmony)
        await pause_if_many(request.input)
        if isinstance(request.input, list):
            request.input = _without_empty_replies(request.input, turn.options.policy)
        if turn.options.storage.background:
            return await in_background(turn, create, request, *args)
        return await create(request, *args)

    def _after_history(self, turn: Turn, request: ResponsesRequest, stored: list[Item]) -> list[Item] | None:
        """Give the turn its new items. Returns all the items of its prompt, or None if it has no history."""
        had_history = bool(stored)
        new = without_repeats([*turn.declared, *items_in(request)], stored)
        inputs: Any = [normalised(item, "input") for item in new]
        if inputs:
            continues = should_continue_final_message(inputs)
        else:
            continues = had_history and stored[-1].get("status") in _UNFINISHED
        continues, from_text = continues and not self._model.is_harmony, self._model.has_text_template
        history = turn.recall(inputs, "input", continues=continues, from_text=from_text)
        return [*history, *for_a_prompt(inputs)] if had_history else None

    async def complete(
        self,
        turn: Turn,
        complete: Callable[..., Awaitable[Any]],
        request: ResponsesRequest,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        response = await complete(request, *args, **kwargs)
        if not isinstance(response, ResponsesResponse):
            return response
        _amend(turn, response)
        for item in response.output:
            complete_item(turn, item)
            if item.type.endswith("_call"):
                restore_escapes(item)
        choice = turn.choices[-1]
        if ending := choice.ending:
            response.stop_reason = ending.stop_reason  # type: ignore[attr-defined]
            if ending.cause is Cause.CANCELLED:
                response.status, response.incomplete_details = "cancelled", None
            elif ending.cause is Cause.ABORT:  # None of OpenAI's reasons describes an operator's abort.
                response.status, response.incomplete_details = "incomplete", None
        if response.status == "completed":
            response.completed_at = int(time.time())  # type: ignore[attr-defined]
        if self._last_is_cut(turn, request, response.output):
            response.output[-1] = response.output[-1].model_copy(update={"status": "incomplete"})
        response = outgoing_response(response)
        final = _dump(response)
        reply = _as_resent(response.output) if turn.memory else []
        items = [as_stored(item) for item in final["output"]]
        await turn.commit(choice, reply or [{"role": "assistant"}], items, final)
        return response

    def stream(
        self, turn: Turn, stream: Callable[..., Events], request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> Events:
        def begin(response: Any) -> None:
            _amend(turn, response)
            if turn.response is None:  # The second event repeats the first one's response.
                turn.begin(request.request_id, conforming_response(_dump(response)))

        return corrected(
            turn, stream(request, *args, **kwargs), begin, partial(self._last_is_cut, turn, request)
        )

    def generation_error(self, turn: Turn, convert: Callable[..., str], error: Exception) -> NoReturn:
        raise error

    def _last_is_cut(self, turn: Turn, request: ResponsesRequest, items: Sequence[Any]) -> bool:
        """Whether the last item was cut.

        A text that a stop ends is complete, but a tool call may not be. Any ending other than a stop or the
        end of turn cuts both.
        """
        if not items:
            return False
        choice = turn.choices[-1]
        if items[-1].type.endswith("_call"):
            calls = [item for item in items if item.type.endswith("_call")]
            arguments = [call.arguments if call.type == "function_call" else None for call in calls]
            return self._calls.last_is_cut(turn, choice, request, arguments)
        return not (choice.ending and choice.ending.cause in (Cause.END_OF_TURN, Cause.STOP))


def _amend(turn: Turn, response: Any) -> None:
    storage = turn.options.storage
    response.store, response.background = storage.store, storage.background
    response.previous_response_id = storage.previous_response_id
    if storage.conversation:
        response.conversation = {"id": storage.conversation}
    if turn.dropped_turns is not None:
        response.dropped_turns, response.dropped_steps = turn.dropped_turns, turn.dropped_steps
    if turn.history_fallback:
        response.history_fallback = turn.history_fallback.value
    if is_closed(turn):
        response.loop_closed = True


def _as_resent(output: Sequence[Any]) -> Any:
    return construct_chat_messages_with_tool_call(
        [item.model_copy(update={"encrypted_content": None}) for item in output]
    )


def _without_empty_replies(items: list[Any], policy: Policy) -> list[Any]:
    """Drop the empty cut replies from resent items, as we do from stored ones.

    A resent item's status shows that it was cut. The last item is always kept, because it may be continued.
    """
    views = [vars(item) if isinstance(item, BaseModel) else item for item in items[:-1]]
    if all(view.get("status") != "incomplete" for view in views):
        return items
    views = [_dump(item) if isinstance(item, BaseModel) else item for item in items[:-1]]
    kept = set(map(id, without_empty_replies(views, policy)))
    return [*(item for item, view in zip(items, views, strict=False) if id(view) in kept), items[-1]]


def _dump(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True)
