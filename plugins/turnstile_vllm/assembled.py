"""A streamed chat reply, assembled from its chunks as a client would assemble it."""

from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponseStreamChoice,
    ChatCompletionStreamResponse,
)

from turnstile.inflight.engine import Choice
from turnstile.sessions.repeats import Result


class Assembled:
    def __init__(self) -> None:
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, dict[str, Any]] = {}
        self._logprobs: list[Any] = []
        self._token_ids: list[int] = []
        self._first: Any = None
        self._last: Any = None

    def take(self, chunk: ChatCompletionStreamResponse, choice: ChatCompletionResponseStreamChoice) -> None:
        self._first, self._last = self._first or chunk, choice
        self._logprobs += (choice.logprobs and choice.logprobs.content) or ()
        self._token_ids += choice.token_ids or ()
        self.add(choice.delta)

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

    def as_result(self, request: ChatCompletionRequest, generated: Choice) -> Result:
        """What a repeat of the request is answered with: a stream that has the whole reply in one chunk.

        vLLM has not yet made its usage chunk when this is called, so the usage is counted here.
        """
        delta = self.message()
        delta["tool_calls"] = [{"index": n, "type": "function", **call} for n, call in self._calls.items()]
        choice = self._last.model_dump(mode="json", exclude_unset=True)
        choice["delta"] = {name: value for name, value in delta.items() if value or name == "content"}
        if self._logprobs:
            choice["logprobs"] = {"content": [entry.model_dump(mode="json") for entry in self._logprobs]}
        if self._token_ids:
            choice["token_ids"] = self._token_ids
        first = self._first.model_dump(mode="json", exclude={"choices", "usage"}, exclude_none=True)
        chunks = [{**first, "choices": [choice]}]
        if request.stream_options and request.stream_options.include_usage:
            prompt, reply = len(generated.prompt), len(generated.reply.tokens)
            usage = {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
            envelope = {name: first[name] for name in ("id", "object", "created", "model")}
            chunks.append({**envelope, "choices": [], "usage": usage})
        return {"chunks": chunks}
