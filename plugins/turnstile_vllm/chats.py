"""The hooks on chat completions and messages: adding a stored history, and committing the parsed reply."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any
from weakref import WeakSet

from starlette.requests import Request
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from turnstile.api.errors import openai_error
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn
from turnstile.sessions.items import from_messages, to_messages
from turnstile.sessions.repeats import Result
from turnstile.sessions.resent import without_repeats
from turnstile_vllm.assembled import Assembled
from turnstile_vllm.calls import Calls, is_json
from turnstile_vllm.loop_closed import in_choice, in_chunks, in_events, in_message
from turnstile_vllm.messages import readable
from turnstile_vllm.surrogates import restore_escapes

Chunks = AsyncGenerator[ChatCompletionStreamResponse | ErrorResponse, None]


class ChatHooks:
    def __init__(self, gateway: Gateway, calls: Calls) -> None:
        self._gateway = gateway
        self._calls = calls
        self._with_cut_calls: WeakSet[Turn] = WeakSet()

    async def create(
        self,
        turn: Turn,
        create: Callable[..., Awaitable[Any]],
        request: ChatCompletionRequest,
        raw_request: Request,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if turn.session:
            try:
                self._add_history(turn, request)
            except Refusal:
                await self._gateway.engine.reject(request.kv_transfer_params, raw_request.headers)
                raise
        return await create(request, raw_request, *args, **kwargs)

    def _add_history(self, turn: Turn, request: ChatCompletionRequest) -> None:
        if request.echo:
            raise Refusal("`echo` would put the question into the stored reply.", "echo")
        if request.continue_final_message and self._gateway.model.is_harmony:
            raise Refusal("This model cannot continue a reply.", "continue_final_message")
        new: list[Any] = readable(request.messages)
        continues, from_text = request.continue_final_message, self._gateway.model.has_text_template
        items = from_messages(new)
        if turn.session and len(fresh := without_repeats(items, turn.session.history)) < len(items):
            items, new = fresh, to_messages(fresh)
        stored = turn.recall(items, "messages", continues=continues, from_text=from_text)
        history: list[Any] = to_messages(stored)
        request.messages = [*history, *new]
        if continues:
            # To resume a cut reply, we put its text after a generation prompt ourselves.
            resumes = turn.continuation is not None
            request.continue_final_message, request.add_generation_prompt = not resumes, resumes

    def error_response(
        self, respond: Callable[..., ErrorResponse], message: str | Exception, *args: Any, **kwargs: Any
    ) -> ErrorResponse:
        if isinstance(message, Refusal):
            raise message
        return respond(message, *args, **kwargs)

    async def complete(
        self,
        turn: Turn,
        complete: Callable[..., Awaitable[Any]],
        request: ChatCompletionRequest,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        response = await complete(request, *args, **kwargs)
        if isinstance(response, ChatCompletionResponse):
            _report_history(turn, response)
            for choice in response.choices:
                in_choice(turn, choice)
                for call in choice.message.tool_calls:
                    restore_escapes(call.function)
                if turn.api.row.parses_arguments:
                    self._drop_cut_call(turn, request, choice)
                if _reads_replies(turn, request):
                    await self._finish(
                        turn, request, choice, choice.message.model_dump(), partial(_whole, response)
                    )
        return response

    def _drop_cut_call(self, turn: Turn, request: ChatCompletionRequest, sent: Any) -> None:
        """Leave a cut call out, on an API that sends arguments as an object and so cannot send a fragment."""
        calls = [call.function.arguments for call in sent.message.tool_calls]
        if calls and not is_json(calls[-1]) and self._report_if_cut(turn, request, sent, calls):
            sent.message.tool_calls.pop()

    def stream(
        self,
        turn: Turn,
        stream: Callable[..., Chunks],
        request: ChatCompletionRequest,
        *args: Any,
        **kwargs: Any,
    ) -> Chunks:
        chunks = stream(request, *args, **kwargs)
        if turn.options.closes_thoughts:
            chunks = in_chunks(turn, chunks)
        if _reads_replies(turn, request) or turn.options.truncate or turn.history_fallback:
            return self._committing(turn, request, chunks)
        return chunks

    async def _committing(self, turn: Turn, request: ChatCompletionRequest, chunks: Chunks) -> Chunks:
        replies: dict[int, Assembled] = {}
        async with aclosing(chunks):
            async for chunk in chunks:
                if isinstance(chunk, ErrorResponse):
                    await turn.fail()
                    yield chunk
                    return
                if not replies:
                    _report_history(turn, chunk)
                for choice in chunk.choices:
                    for part in choice.delta.tool_calls:
                        if part.function:
                            restore_escapes(part.function)
                    reply = replies.setdefault(choice.index, Assembled())
                    reply.take(chunk, choice)
                    try:
                        if choice.finish_reason and _reads_replies(turn, request):
                            result = partial(reply.as_result, request, turn.choices[choice.index])
                            await self._finish(turn, request, choice, reply.message(), result)
                    except Refusal as refusal:
                        yield ErrorResponse.model_validate(openai_error(refusal))
                        return
                yield chunk

    async def _finish(
        self,
        turn: Turn,
        request: ChatCompletionRequest,
        sent: Any,
        message: dict[str, Any],
        result: Callable[[], Result],
    ) -> None:
        """Commit a choice's `message`.

        `sent` is the choice as the client will get it. `result` makes the answer for a repeat of the request.
        """
        calls = [call["function"]["arguments"] for call in message.get("tool_calls") or ()]
        items = None
        if calls and self._report_if_cut(turn, request, sent, calls):
            items = from_messages([message])
            items[-1]["status"] = "incomplete"
        await turn.commit(
            turn.choices[sent.index], [message], items, result=result() if turn.is_idempotent else None
        )

    def _report_if_cut(self, turn: Turn, request: ChatCompletionRequest, sent: Any, calls: list[str]) -> bool:
        """Whether the last of `calls` was cut. If so, `finish_reason` is changed from `tool_calls`."""
        if cut := self._calls.last_is_cut(turn, turn.choices[sent.index], request, calls):
            self._with_cut_calls.add(turn)
            if sent.finish_reason == "tool_calls":
                sent.finish_reason = "stop"
        return cut

    def as_message(self, turn: Turn, convert: Callable[..., Any], response: ChatCompletionResponse) -> Any:
        return in_message(turn, convert(response))

    def as_message_stream(self, turn: Turn, convert: Callable[..., Any], chunks: Chunks) -> Any:
        return in_events(turn, convert(chunks)) if turn.options.closes_thoughts else convert(chunks)

    def anthropic_stop_reason(
        self, turn: Turn, convert: Callable[..., Any], *reasons: Any, tool_used: bool, tool_complete: bool
    ) -> Any:
        whole = turn not in self._with_cut_calls
        return convert(*reasons, tool_used=tool_used and whole, tool_complete=tool_complete and whole)


def _reads_replies(turn: Turn, request: ChatCompletionRequest) -> bool:
    """Whether we need the parsed reply: to commit it, or to see whether a stop has cut a call."""
    is_kept = bool(turn.session or turn.memory) or turn.is_recorded
    return turn.cancellable and (is_kept or bool(request.tools and turn.options.stops))


def _whole(response: ChatCompletionResponse) -> Result:
    return {"body": response.model_dump(mode="json")}


def _report_history(turn: Turn, response: Any) -> None:
    if turn.dropped_turns is not None:
        response.dropped_turns, response.dropped_steps = turn.dropped_turns, turn.dropped_steps
    if turn.history_fallback:
        response.history_fallback = turn.history_fallback.value
