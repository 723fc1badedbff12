"""Tool calls that were cut short, which must neither run nor be reported as finished."""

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
        # vLLM's newer parsers make JSON of any fragment.
        parser = online.parser.tool_parser_cls if online.parser else None
        self._closes_calls = bool(parser and parser.engine_based_streaming)

    def is_due(self, turn: Turn, is_due: Callable[[Any], bool], context: Any) -> bool:
        if not is_due(context):
            return False
        # Harmony's context holds no items, and its call is of no function.
        items = getattr(context, "response_messages", ())
        calls = list(takewhile(lambda item: getattr(item, "type", None) == "function_call", reversed(items)))
        arguments = [call.arguments for call in reversed(calls)] or [None]
        return not self.last_is_cut(turn, turn.choices[-1], context.request, arguments)

    async def run(self, turn: Turn, call: Callable[[Any], Awaitable[Any]], context: Any) -> Any:
        """An abort leaves the call without a result, and then ends the choice that would have read it."""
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
        """Whether the model had yet to finish the last of its `calls`.

        Each is given by its arguments, or by None if it is not told as JSON. A caller's stop need not have
        cut it: `</tool_call>` is a common one, and so is the model's own end.
        """
        cause, reply = choice.ending and choice.ending.cause, choice.reply
        if cause is not Cause.STOP:
            return cause is not Cause.END_OF_TURN
        if reply.tokens[-1] in reply.plan.end.ids or reply.tokens[-1] in self._eos:
            return False
        if self._online.use_harmony:  # Its parser adds nothing to what the model wrote.
            return not is_json(calls[-1] or "")
        if calls[-1] is not None and not (is_json(calls[-1]) and self._closes_calls):
            return not is_json(calls[-1])
        return self._is_open(choice, request, turn.continuation or Continuation((), ()), len(calls) - 1)

    def _is_open(self, choice: Choice, request: Any, begun: Continuation, index: int) -> bool:
        """A parser closes an open call only when it is told that the reply is over.

        So parse the reply again with its stop, do not say so, and see whether the arguments are whole.
        `begun` is what earlier turns wrote of the reply.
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
