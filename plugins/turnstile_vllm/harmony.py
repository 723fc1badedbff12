"""Stops on gpt-oss, whose replies vLLM builds from their ids with Harmony's parser, and not from their text.

A `Reply` still decides where such a reply ends. But the parser would show the stop, so what it makes
of the ids is cut at the same place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from json import JSONDecodeError
from typing import Any
from weakref import WeakKeyDictionary

from openai_harmony import HarmonyError, Message, TextContent
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding, get_streamable_parser_for_assistant
from vllm.parser.harmony import ChunkResult, HarmonyParser, Segment

from turnstile.inflight.engine import Choice
from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause
from turnstile.stops.matcher import Matcher
from turnstile.stops.reply import Reply
from turnstile.stops.spec import Stops
from turnstile_vllm.reasoning import Thoughts
from turnstile_vllm.releases import parse_harmony


def harmony_thoughts(turn: Turn, parser_arguments: dict[str, Any] | None) -> Thoughts | None:
    if not turn.api.row.is_chat:
        return None
    return Thoughts(lambda prompt: _Channels(turn.options.stops, prompt))


def harmony_marker(choice: Choice, parser_arguments: dict[str, Any] | None) -> Sequence[int]:
    """It leaves the next message's channel to the model, which may have a tool to call."""
    channels = _Channels(Stops(), choice.prompt)
    for token in choice.reply.tokens:
        channels.answer_in(token, "")
    if not channels.is_thinking:
        return ()
    marker: list[int] = get_encoding().encode("<|end|><|start|>assistant", allowed_special="all")
    return marker


def _is_read(channel: str | None, stops: Stops) -> bool:
    """Whether stops fire there. A message has no channel until its header is over."""
    return channel is not None and (channel != "analysis" or stops.in_reasoning)


class _Channels:
    def __init__(self, stops: Stops, prompt: Sequence[int]) -> None:
        self._stops = stops
        self._parser = get_streamable_parser_for_assistant()
        # A prefill has begun the reply in the prompt, after `<|start|>assistant`.
        (start,) = get_encoding().encode("<|start|>", allowed_special="all")
        for token in reversed(list(takewhile(start.__ne__, reversed(prompt)))[:-1]):
            self.answer_in(token, "")

    @property
    def is_thinking(self) -> bool:
        """Code for a built-in tool is on the same channel, but has a recipient."""
        return self._parser.current_channel == "analysis" and self._parser.current_recipient is None

    def answer_in(self, token: int, text: str) -> int | None:
        channel = self._parser.current_channel
        with suppress(HarmonyError):  # vLLM passes over such a token too.
            self._parser.process(token)
        return 0 if _is_read(channel, self._stops) else None


class Harmony:
    def __init__(self) -> None:
        self._editors: WeakKeyDictionary[HarmonyParser, _Editor] = WeakKeyDictionary()

    def process_chunk(
        self, turn: Turn, process: Callable[..., ChunkResult], parser: HarmonyParser, ids: Any
    ) -> ChunkResult:
        if not (turn.options.stops and turn.choices):
            return process(parser, ids)
        if parser not in self._editors:
            self._editors[parser] = _Editor(turn.choices[-1].reply)
        result, sources = parse_harmony(partial(process, parser), ids)
        result.segments = list(self._editors[parser].edit(result.segments, sources))
        return result

    def flush(self, flush: Callable[..., list[Segment]], parser: HarmonyParser) -> list[Segment]:
        editor = self._editors.pop(parser, None)
        return list(editor.edit(flush(parser))) if editor else flush(parser)

    def browser_events(self, turn: Turn, emit: Callable[..., list[Any]], *args: Any) -> list[Any]:
        """A search that was cut is left out, as it is from an unstreamed response."""
        try:
            return emit(*args)
        except JSONDecodeError:
            if (ending := turn.choices[-1].ending) and ending.cause is not Cause.END_OF_TURN:
                return []
            raise


class _Editor:
    """Takes the stop out of one reply's segments, of which there is one for each token."""

    def __init__(self, reply: Reply) -> None:
        self._plan, self._unarmed = reply.plan, reply.min_tokens
        self._matcher = Matcher(reply.plan)
        self._shown: list[str] = []
        self._stopped = False

    def edit(self, segments: Sequence[Segment], ids: Sequence[int] = ()) -> Iterator[Segment]:
        """`ids` has the token behind each segment, unless they are a flush's."""
        tokens = iter(ids)
        for segment in segments:
            token = next(tokens, None)
            self._unarmed -= 1
            if segment.completed_message:
                yield from self._complete(segment.completed_message)
            elif segment.delta and _is_read(segment.channel, self._plan.stops):
                segment = segment._replace(delta=self._show(token, segment.delta))
            yield segment

    def _show(self, token: int | None, text: str) -> str:
        stops, armed = self._plan.stops, self._unarmed < 0
        if armed and token in stops.ids and not stops.include:
            self._stopped = True
        elif not self._stopped:
            self._stopped = self._matcher.feed(text, armed=armed) is not None
        self._shown.append(self._matcher.release(final=self._stopped))
        return self._shown[-1]

    def _complete(self, message: Message) -> Iterator[Segment]:
        if self._stopped:
            message.content = [TextContent(text="".join(self._shown))]
        elif held := self._matcher.release(final=True):
            yield Segment(message.channel, message.recipient, held)
        self._matcher, self._shown, self._stopped = Matcher(self._plan), [], False
