"""Recognising a tool call that was cut, which must neither run nor be reported as finished."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Sequence
from itertools import takewhile
from typing import Any

from vllm.parser.abstract_parser import Parser
from vllm.renderers.online_renderer import OnlineRenderer

from turnstile.inflight.engine import Choice
from turnstile.inflight.turn import Turn
from turnstile.sessions.continuation import Continuation
from turnstile.stops.endings import Cause
from turnstile_vllm.resuming import split


class Calls:
    def __init__(self, online: OnlineRenderer, eos: Collection[int]) -> None:
        self._online = online
        self._eos = eos
        # vLLM's newer parsers complete any fragment of arguments to valid JSON.
        parser = online.parser.tool_parser_cls if online.parser else None
        self._closes_calls = bool(parser and parser.engine_based_streaming)

    def is_due(self, turn: Turn, is_due: Callable[[Any], bool], context: Any) -> bool:
        """Whether vLLM should run a built-in tool now. It must not if the call was cut."""
        if not is_due(context):
            return False
        # Harmony's context has no `response_messages`. Its call is not a function call, so it has no JSON
        # arguments.
        items = getattr(context, "response_messages", ())
        calls = list(takewhile(lambda item: getattr(item, "type", None) == "function_call", reversed(items)))
        arguments = [call.arguments for call in reversed(calls)] or [None]
        return not self.last_is_cut(turn, turn.choices[-1], context.request, arguments)

    async def run(self, turn: Turn, call: Callable[[Any], Awaitable[Any]], context: Any) -> Any:
        """Run a built-in tool, unless the turn is aborted first.

        After an abort the call has no result. vLLM then starts the next choice, which the same abort ends.
        """
        if turn.aborted:
            return []
        racing = [asyncio.ensure_future(work) for work in (call(context), turn.wait_for_abort())]
        try:
            done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in racing:
                task.cancel()
        return racing[0].result() if racing[0] in done else []

    def last_is_cut(self, turn: Turn, choice: Choice, request: Any, calls: Sequence[str | None]) -> bool:
        """Whether the reply ended before the model had finished the last of `calls`.

        Each entry of `calls` is a call's arguments, or None for a call whose arguments the client does not
        get as JSON. A reply that a caller's stop ended may still have a whole call: callers often use
        `</tool_call>`, or the model's own end of turn, as a stop.
        """
        cause, reply = choice.ending and choice.ending.cause, choice.reply
        if cause is not Cause.STOP:
            return cause is not Cause.END_OF_TURN
        if reply.tokens[-1] in reply.plan.end.ids or reply.tokens[-1] in self._eos:
            return False
        if self._online.use_harmony:  # Harmony's parser never completes the arguments.
            return not is_json(calls[-1] or "")
        if calls[-1] is not None and not (is_json(calls[-1]) and self._closes_calls):
            return not is_json(calls[-1])
        return self._is_open(choice, request, turn.continuation or Continuation((), ()), len(calls) - 1)

    def _is_open(self, choice: Choice, request: Any, begun: Continuation, index: int) -> bool:
        """Whether the call at `index` is unfinished, for a parser whose output does not show that.

        Such a parser completes a call's arguments only when it is told that the reply has finished. So we
        parse the reply again, including its stop, with `finished=False`, and see whether the arguments are
        valid JSON. `begun` is the part of the reply that earlier turns wrote.
        """
        reply, parser = choice.reply, self._parser(request)
        prompt, ids = split(parser, choice.prompt, begun.raw)
        text = begun.text + "".join(span.text for span in reply.written(reply.through_stop()))
        index += len(begun.whole_calls)
        delta = parser.parse_delta(text, [*ids, *reply.tokens], request, prompt, finished=False)
        parts = [part.function for part in (delta.tool_calls if delta else ()) if part.index == index]
        return not is_json("".join(part.arguments or "" for part in parts if part))

    def _parser(self, request: Any) -> Parser:
        online = self._online
        assert online.parser is not None
        return online.parser(
            online.renderer.get_tokenizer(),
            request.tools,
            model_config=online.model_config,
            chat_template_kwargs=online.effective_chat_template_kwargs(request),
        )


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
