"""Stops on gpt-oss. vLLM builds its replies from their ids with Harmony's parser, and not from their text.

A `Reply` still decides where the reply ends. But the parser decodes every id, including those of the stop, so
we remove the stop from the parser's output as well.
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
    """The ids that end the thought and start a new message, or none if the choice is not in a thought.

    The model chooses the new message's channel, because it may want to call a tool.
    """
    channels = _Channels(Stops(), choice.prompt)
    for token in choice.reply.tokens:
        channels.answer_in(token, "")
    if not channels.is_thinking:
        return ()
    marker: list[int] = get_encoding().encode("<|end|><|start|>assistant", allowed_special="all")
    return marker


def _is_read(channel: str | None, stops: Stops) -> bool:
    """Whether stops fire in `channel`. It is None while a message's header is still being written."""
    return channel is not None and (channel != "analysis" or stops.in_reasoning)


class _Channels:
    """Follows a reply's channels, to tell a `Reply` where its stops may fire."""

    def __init__(self, stops: Stops, prompt: Sequence[int]) -> None:
        self._stops = stops
        self._parser = get_streamable_parser_for_assistant()
        # With a prefill, the reply begins in the prompt. So read what follows the last `<|start|>assistant`.
        (start,) = get_encoding().encode("<|start|>", allowed_special="all")
        for token in reversed(list(takewhile(start.__ne__, reversed(prompt)))[:-1]):
            self.answer_in(token, "")

    @property
    def is_thinking(self) -> bool:
        """A built-in tool's code is also on the analysis channel, but it has a recipient."""
        return self._parser.current_channel == "analysis" and self._parser.current_recipient is None

    def answer_in(self, token: int, text: str) -> int | None:
        channel = self._parser.current_channel
        with suppress(HarmonyError):  # vLLM also skips a token that the parser rejects.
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
        """Send no events for a search that was cut. An unstreamed response leaves it out too."""
        try:
            return emit(*args)
        except JSONDecodeError:
            if (ending := turn.choices[-1].ending) and ending.cause is not Cause.END_OF_TURN:
                return []
            raise


class _Editor:
    """Removes the stop from one reply's segments. The parser makes one segment for each token."""

    def __init__(self, reply: Reply) -> None:
        self._plan, self._unarmed = reply.plan, reply.min_tokens
        self._matcher = Matcher(reply.plan)
        self._shown: list[str] = []
        self._stopped = False

    def edit(self, segments: Sequence[Segment], ids: Sequence[int] = ()) -> Iterator[Segment]:
        """`ids` holds the token of each segment. It is empty for the segments of a flush."""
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
