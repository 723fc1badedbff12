"""The fast path for streams on the Responses API. `runs.py` says how it works.

For each token, vLLM steps a state machine, and builds, numbers and serialises an event. That event differs
from the previous one only in its text and its number.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from vllm.entrypoints.openai.responses.context import SimpleContext
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.outputs import RequestOutput

from turnstile.inflight.turn import Turn
from turnstile_vllm import hooks
from turnstile_vllm.events import Events
from turnstile_vllm.hooks import Hook
from turnstile_vllm.speedups import Serving
from turnstile_vllm.speedups.runs import Feed, only_text

Contexts = AsyncGenerator[SimpleContext, None]
"""Yields the same context after each output. The context holds that output as `last_output`."""

_IN_RUNS = ("response.output_text.delta", "response.reasoning_text.delta")


class Deltas:
    def stream(
        self,
        turn: Turn,
        write: Callable[..., Events],
        request: ResponsesRequest,
        sampling_params: Any,
        result_generator: Contexts,
        context: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Events:
        is_simple = type(context) is SimpleContext and not request.is_include_output_logprobs()
        if not is_simple or turn.options.storage.background:
            return write(request, sampling_params, result_generator, context, *args, **kwargs)
        feed = Feed(request, result_generator, _last_output)
        return _fast_path(
            turn, feed, write(request, sampling_params, _contexts(feed, context), context, *args, **kwargs)
        )


HOOKS = (
    Hook(
        "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses.responses_stream_generator",
        "request sampling_params result_generator context",
        Deltas.stream,
        "We write the events of a run ourselves, which costs less.",
    ),
)


def apply(serving: Serving) -> None:
    hooks.install(Deltas(), on=[serving.responses], table=HOOKS)


class _Written(NamedTuple):
    """An event that is already serialised, with only the members that vLLM's route uses."""

    type: str
    json: str

    def model_dump_json(self, indent: None, by_alias: bool) -> str:
        return self.json


def _last_output(context: SimpleContext) -> RequestOutput:
    assert context.last_output is not None
    return context.last_output


async def _contexts(feed: Feed[SimpleContext], context: SimpleContext) -> Contexts:
    """The feed's outputs, with the feed in place of the context's parser.

    The real parser is put back at the end, because vLLM then parses the whole response with it.
    """
    feed.parser, context.response_parser = context.response_parser, feed  # type: ignore[assignment]
    try:
        async with aclosing(feed.outputs()) as outputs:
            async for output in outputs:
                yield output
    finally:
        context.response_parser = feed.parser


async def _fast_path(turn: Turn, feed: Feed[SimpleContext], events: Events) -> Events:
    """vLLM's `events`, with those of each run written here. `added` is how far ours shift vLLM's numbers."""
    added, is_summary_due = 0, False
    async with aclosing(feed.source), aclosing(events):
        async for event in events:
            if is_summary_due and event.type in _IN_RUNS:
                added, is_summary_due = added - 1, False
                continue
            event.sequence_number += added
            yield event
            if event.type in _IN_RUNS and turn.unfinished and feed.last and (first := only_text(feed.last)):
                form, number = _form_of(event), event.sequence_number
                async for text in feed.run(feed.last, first[0]):
                    if text:
                        added, number, is_summary_due = added + 1, number + 1, True
                        yield _Written(
                            event.type, form % {"delta": encode_basestring(text), "number": number}
                        )


def _form_of(event: Any) -> str:
    """The event's JSON as a format string, with placeholders for its text and its number."""
    written: str = event.model_copy(update={"delta": "", "sequence_number": 0}).model_dump_json(by_alias=True)
    form = written.replace("%", "%%").replace('"delta":""', '"delta":%(delta)s')
    return form.replace('"sequence_number":0', '"sequence_number":%(number)d')
