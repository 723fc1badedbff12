"""The fast path for streams of chat completions and messages. `runs.py` says how it works.

For each token, vLLM builds, validates and serialises three pydantic models. The chunk that they make differs
from the previous one only in its text.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from json.encoder import encode_basestring
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.outputs import RequestOutput

from turnstile.inflight.turn import Turn
from turnstile_vllm import hooks
from turnstile_vllm.hooks import Hook
from turnstile_vllm.speedups import Serving
from turnstile_vllm.speedups.runs import Feed, Field, only_text

Outputs = AsyncGenerator[RequestOutput, None]
Chunks = AsyncGenerator[str, None]


class _Format(NamedTuple):
    keys: dict[Field, str]
    """What the API calls the fields of a delta."""
    has_every_chunk: bool
    """Whether the API also sends chunks that have no text, and the usage in each chunk."""


_CHAT_COMPLETIONS = _Format({"content": '"content":', "reasoning": '"reasoning":'}, has_every_chunk=True)
_MESSAGES = _Format({"content": '"text":', "reasoning": '"thinking":'}, has_every_chunk=False)


class PlainStreams:
    def __init__(self, format_: _Format) -> None:
        self._format = format_
        self._without_parser: WeakKeyDictionary[Turn, Feed[RequestOutput]] = WeakKeyDictionary()

    def stream(
        self,
        turn: Turn,
        write: Callable[..., Chunks],
        request: ChatCompletionRequest,
        outputs: Outputs,
        *args: Any,
        **kwargs: Any,
    ) -> Chunks:
        counts = request.stream_options and request.stream_options.continuous_usage_stats
        if (counts and self._format.has_every_chunk) or not _is_plain(turn, request):
            return write(request, outputs, *args, **kwargs)
        feed = Feed(request, outputs, lambda output: output)
        return self._fast_path(turn, feed, write(request, feed.outputs(), *args, **kwargs))

    def make_parser(self, turn: Turn, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parser = make(*args, **kwargs)
        if feed := self._without_parser.pop(turn, None):
            feed.parser = parser
        return feed or parser

    async def _fast_path(self, turn: Turn, feed: Feed[RequestOutput], chunks: Chunks) -> Chunks:
        is_summary_due = False
        async with aclosing(feed.source), aclosing(chunks):
            self._without_parser[turn] = feed  # vLLM calls `make_parser` before it yields the first chunk.
            try:
                first = await anext(chunks)
            finally:
                self._without_parser.pop(turn, None)
            yield first
            async for chunk in chunks:
                if is_summary_due:
                    is_summary_due = False
                    continue
                yield chunk
                if turn.unfinished and feed.last and (added := only_text(feed.last)):
                    field, text = added
                    key = self._format.keys[field]
                    head, found, tail = chunk.partition(key + encode_basestring(text))
                    if found:
                        async for text in feed.run(feed.last, field):
                            if text or self._format.has_every_chunk:
                                is_summary_due = True
                                yield f"{head}{key}{encode_basestring(text)}{tail}"


_CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"

# fmt: off
HOOKS = (
    Hook(f"{_CHAT}.chat_completion_stream_generator", "request result_generator", PlainStreams.stream,
         "We write the chunks of a run ourselves, which costs less."),
    Hook(f"{_CHAT}._make_parser", "", PlainStreams.make_parser,
         "We parse a run's outputs ourselves, so we need the parser that vLLM makes for the stream."),
)
# fmt: on


def apply(serving: Serving) -> None:
    for api, format_ in ((serving.chat, _CHAT_COMPLETIONS), (serving.messages, _MESSAGES)):
        if not (api.enable_log_outputs or api.enable_per_request_metrics or api.enable_force_include_usage):
            hooks.install(PlainStreams(format_), on=[api], table=HOOKS)


def _is_plain(turn: Turn, request: ChatCompletionRequest) -> bool:
    """Whether the request has one choice, and its chunks hold nothing but deltas."""
    adds = request.logprobs or request.echo or request.return_token_ids
    return (request.n or 1) == 1 and not (adds or turn.options.beam_search)
