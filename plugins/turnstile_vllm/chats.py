"""The hooks on chat completions and messages: adding a stored history, and committing the parsed reply."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from turnstile.api.errors import openai_error
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn, current_turn
from turnstile.sessions.items import from_messages, to_messages
from turnstile_vllm.messages import readable
from turnstile_vllm.refusals import reported
from turnstile_vllm.seams import wrap

Chunks = AsyncGenerator[ChatCompletionStreamResponse | ErrorResponse, None]


class Chats:
    def __init__(self, serving: OpenAIServingChat, gateway: Gateway) -> None:
        self._gateway = gateway
        wrap(serving, "create_chat_completion", self._create)
        wrap(serving, "chat_completion_full_generator", self._complete)
        wrap(serving, "chat_completion_stream_generator_raw", self._stream)

    async def _create(
        self, create: Callable[..., Awaitable[Any]], request: ChatCompletionRequest, *args: Any
    ) -> Any:
        turn = current_turn.get()
        if turn and turn.session:
            new: list[Any] = readable(request.messages)
            with reported():
                if request.echo:
                    raise Refusal("`echo` would put the question into the stored reply.", "echo")
                if request.continue_final_message and self._gateway.model.is_harmony:
                    raise Refusal("This model cannot continue a reply.", "continue_final_message")
                turn.session.take(from_messages(new), "messages", continues=request.continue_final_message)
                history: list[Any] = to_messages(turn.session.history)
            request.messages = [*history, *new]
            if request.continue_final_message:
                request.add_generation_prompt = False
        return await create(request, *args)

    async def _complete(
        self,
        complete: Callable[..., Awaitable[Any]],
        request: ChatCompletionRequest,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        response = await complete(request, *args, **kwargs)
        turn = current_turn.get()
        if turn and isinstance(response, ChatCompletionResponse):
            _report_truncation(turn, response)
            if turn.session or turn.memory:
                with reported():
                    for choice in response.choices:
                        await self._commit(turn, choice.index, choice.message.model_dump())
        return response

    def _stream(self, stream: Callable[..., Chunks], *args: Any, **kwargs: Any) -> Chunks:
        chunks, turn = stream(*args, **kwargs), current_turn.get()
        if turn and (turn.session or turn.memory or turn.options.truncate):
            return self._committing(turn, chunks)
        return chunks

    async def _committing(self, turn: Turn, chunks: Chunks) -> Chunks:
        replies: dict[int, _Assembled] = {}
        async with aclosing(chunks):
            async for chunk in chunks:
                if isinstance(chunk, ChatCompletionStreamResponse):
                    if not replies:
                        _report_truncation(turn, chunk)
                    for choice in chunk.choices:
                        reply = replies.setdefault(choice.index, _Assembled())
                        reply.add(choice.delta)
                        try:
                            if choice.finish_reason:
                                await self._commit(turn, choice.index, reply.message())
                        except Refusal as refusal:
                            yield ErrorResponse.model_validate(openai_error(refusal))
                            return
                yield chunk

    async def _commit(self, turn: Turn, index: int, message: dict[str, Any]) -> None:
        await self._gateway.commit(turn, turn.choices[index], [message])


class _Assembled:
    """A streamed reply, put together as a client would."""

    def __init__(self) -> None:
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, dict[str, Any]] = {}

    def add(self, delta: Any) -> None:
        self._content.append(delta.content or "")
        self._reasoning.append(delta.reasoning or "")
        for part in delta.tool_calls:
            call = self._calls.setdefault(part.index, {"id": None, "function": {"name": "", "arguments": ""}})
            call["id"] = call["id"] or part.id
            if part.function:
                call["function"]["name"] = call["function"]["name"] or part.function.name or ""
                call["function"]["arguments"] += part.function.arguments or ""

    def message(self) -> dict[str, Any]:
        return {
            "role": "assistant",
            "content": "".join(self._content),
            "reasoning": "".join(self._reasoning),
            "tool_calls": list(self._calls.values()),
        }


def _report_truncation(turn: Turn, response: Any) -> None:
    if turn.dropped_turns is not None:
        response.dropped_turns = turn.dropped_turns
