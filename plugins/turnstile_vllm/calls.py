"""Tool calls that were cut short, which must neither run nor be reported as finished."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from vllm.parser.abstract_parser import Parser
from vllm.renderers.online_renderer import OnlineRenderer

from turnstile.inflight.engine import Choice
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause


class Calls:
    def __init__(self, online: OnlineRenderer, eos: Collection[int]) -> None:
        self._online = online
        self._eos = eos

    def is_due(self, turn: Turn, is_due: Callable[[Any], bool], context: Any) -> bool:
        return is_due(context) and not self.last_is_cut(turn.choices[-1], context.request, 1)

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

    def last_is_cut(self, choice: Choice, request: Any, count: int) -> bool:
        """Whether the model had yet to finish the last of the `count` calls that its reply ends in.

        A caller's stop need not have cut it: `</tool_call>` is a common one, and so is the model's own end.
        """
        cause, reply = choice.ending and choice.ending.cause, choice.reply
        if cause is not Cause.STOP:
            return cause is not Cause.END_OF_TURN
        if reply.tokens[-1] in reply.plan.end.ids or reply.tokens[-1] in self._eos:
            return False
        return count > self._finished(choice, request)

    def _finished(self, choice: Choice, request: Any) -> int:
        """How many calls were whole when the stop fired. The answer is the same for a stream."""
        reply, parser = choice.reply, self._parser(choice, request)
        shown = reply.through_stop() if reply.plan.stops.include else reply.before_stop()
        *_, calls = parser.parse(reply.text(shown), request, self._online.enable_auto_tools, reply.tokens)
        whole = sum(is_json(call.arguments) for call in calls or ())
        if not (whole and parser.tool_parser_cls and parser.tool_parser_cls.engine_based_streaming):
            return whole
        # These parsers close whatever call is open when a reply is over. Until then, they stream a call's
        # last brace only once the model has closed it.
        delta = self._parser(choice, request).parse_delta(
            reply.text(reply.through_stop()), reply.tokens, request, list(choice.prompt), finished=False
        )
        arguments: dict[int, str] = defaultdict(str)
        for part in delta.tool_calls if delta else ():
            arguments[part.index] += (part.function and part.function.arguments) or ""
        return min(whole, sum(map(is_json, arguments.values())))

    def _parser(self, choice: Choice, request: Any) -> Parser:
        online = self._online
        assert online.parser is not None
        parser = online.parser(
            online.renderer.get_tokenizer(),
            request.tools,
            model_config=online.model_config,
            chat_template_kwargs=online.effective_chat_template_kwargs(request),
        )
        parser.set_prompt_token_ids(choice.prompt)
        return parser


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
