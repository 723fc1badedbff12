"""A short cut for the middle of a plain chat stream.

For each token vLLM builds, validates and serialises three models, to write a chunk that differs from
the last only in its text. Here vLLM writes a stream's first chunks and its last ones, and those
between are its first chunk of text again, with other text in it.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from json.encoder import encode_basestring
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.outputs import RequestOutput

from turnstile.inflight.turn import Turn

Outputs = AsyncGenerator[RequestOutput, None]
Chunks = AsyncGenerator[str, None]

_CONTENT = '"delta":{"content":'
_UNFINISHED = '"finish_reason":null'


class PlainStreams:
    def __init__(self, serving: OpenAIServingChat) -> None:
        self._possible = not (
            serving.parser_cls
            or serving.enable_log_outputs
            or serving.enable_per_request_metrics
            or serving.enable_force_include_usage
        )

    def stream(
        self,
        turn: Turn,
        write: Callable[..., Chunks],
        request: ChatCompletionRequest,
        outputs: Outputs,
        *args: Any,
        **kwargs: Any,
    ) -> Chunks:
        if self._possible and _is_plain(turn, request):
            return _short_cut(lambda fed: write(request, fed, *args, **kwargs), outputs)
        return write(request, outputs, *args, **kwargs)


def _is_plain(turn: Turn, request: ChatCompletionRequest) -> bool:
    if turn.session or turn.memory or turn.is_recorded or turn.options.beam_search:
        return False  # These read every chunk.
    counts_each_chunk = request.stream_options and request.stream_options.continuous_usage_stats
    return (request.n or 1) == 1 and not (
        request.logprobs or request.echo or request.return_token_ids or counts_each_chunk
    )


async def _short_cut(write: Callable[[Outputs], Chunks], outputs: Outputs) -> Chunks:
    handed: list[RequestOutput | Exception] = []

    async def feed() -> Outputs:
        """What the short cut has handed back, and otherwise the engine's outputs themselves."""
        while output := handed.pop() if handed else await anext(outputs, None):
            if isinstance(output, Exception):
                raise output
            yield output

    async with aclosing(outputs), aclosing(write(feed())) as chunks:
        async for chunk in chunks:
            yield chunk
            head, found, rest = chunk.partition(_CONTENT)
            head, tail = head + found, rest[rest.rfind('"}') + 1 :]
            if _UNFINISHED not in tail:
                continue
            skipped: list[int] = []
            try:
                async for output in outputs:
                    (choice,) = output.outputs
                    if choice.finish_reason is not None:
                        choice.token_ids = [*skipped, *choice.token_ids]  # So that usage counts them.
                        handed.append(output)
                        break
                    skipped += choice.token_ids
                    yield head + encode_basestring(choice.text) + tail
            except Exception as error:
                handed.append(error)
