"""Parsing a reply that continues a cut one. vLLM's parsers can only parse a reply from its start."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage, DeltaToolCall
from vllm.parser.abstract_parser import Parser
from vllm.parser.harmony import HarmonyParser

from turnstile.inflight.turn import Turn
from turnstile.sessions.continuation import Continuation
from turnstile_vllm.blanks import WithoutBlanks
from turnstile_vllm.prefills import after_prefill


class Parsers:
    """The hook that wraps vLLM's parser for a prefill, a continued reply, or a stored reply with tools."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        self._markers = markers

    def make(self, turn: Turn, make: Callable[..., Parser | None], request: Any, *args: Any) -> Any:
        parser, cut = make(request, *args), turn.continuation
        if parser and turn.api.row.takes_prefill and request.continue_final_message:
            return after_prefill(parser, request)
        if parser and cut and cut.raw:
            return Resumed(parser, cut, self._markers)
        may_call = parser and request.tools and not isinstance(parser, HarmonyParser)
        return WithoutBlanks(parser) if may_call and turn.options.storage.writes else parser


def split(parser: Parser, prompt: Sequence[int], text: str) -> tuple[list[int], list[int]]:
    """Split a `prompt` that ends in `text` into the ids before that text and the ids of that text."""

    def length(count: int) -> int:
        return len(
            parser.model_tokenizer.decode(list(prompt[len(prompt) - count :]), skip_special_tokens=False)
        )

    start = len(prompt) - bisect_left(range(min(len(prompt), len(text.encode()))), len(text), key=length)
    return list(prompt[:start]), list(prompt[start:])


class Resumed:
    """Wraps a parser. It feeds it the cut reply first, and returns only what the client does not have yet."""

    def __init__(self, parser: Parser, cut: Continuation, markers: Mapping[int, str]) -> None:
        self._markers = markers
        self._parser = parser
        self._cut = cut
        self._prompt: list[int] = []
        self._ids: list[int] = []
        self._unread = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def set_prompt_token_ids(self, prompt: Sequence[int]) -> None:
        if not self._ids:
            self._prompt, self._ids = split(self._parser, prompt, self._cut.raw)
        self._parser.set_prompt_token_ids(self._prompt)

    def parse(
        self, text: str, request: Any, enable_auto_tools: bool, model_output_token_ids: Sequence[int]
    ) -> tuple[str | None, str | None, list[Any]]:
        cut, ids = self._cut, [*self._ids, *model_output_token_ids]
        reasoning, content, calls = self._parser.parse(cut.text + text, request, enable_auto_tools, ids)
        # If the last call is cut, some parsers return all the calls as text.
        del cut.whole_calls[len(calls or ()) :]
        reasoning = cut.reasoning.add(reasoning) if request.include_reasoning else None
        return reasoning, cut.content.add(content), (calls or [])[len(cut.whole_calls) :]

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None,
        finished: bool,
    ) -> DeltaMessage | None:
        pieces = [(delta_text, delta_token_ids, finished)]
        if self._unread:
            self._unread = False
            self.set_prompt_token_ids(prompt_token_ids or ())
            pieces[:0] = [(text, ids, False) for text, ids in self._pieces()]
        deltas = [
            delta
            for text, ids, last in pieces
            if (delta := self._parser.parse_delta(text, ids, request, self._prompt, finished=last))
        ]
        cut, reasoning = self._cut, "".join(delta.reasoning or "" for delta in deltas)
        new: dict[str, Any] = {
            "reasoning": request.include_reasoning and cut.reasoning.add(reasoning),
            "content": cut.content.add("".join(delta.content or "" for delta in deltas)),
            "tool_calls": _calls_after(len(cut.whole_calls), deltas),
        }
        new = {name: value for name, value in new.items() if value}
        return DeltaMessage(**new) if new else None

    def _pieces(self) -> Iterator[tuple[str, list[int]]]:
        """The cut reply in pieces. Each marker is its own piece, or some parsers would miss it."""
        text, start = self._cut.text, 0
        for at, token in enumerate(self._ids):
            if (marker := self._markers.get(token)) and marker in text:
                before, _, text = text.partition(marker)
                if before:
                    yield before, self._ids[start:at]
                yield marker, [token]
                start = at + 1
        if text:
            yield text, self._ids[start:]

    def count_reasoning_tokens(self, ids: Sequence[int]) -> int:
        """Reasoning comes first in a reply, so any beyond the cut reply's length is this turn's."""
        return max(self._parser.count_reasoning_tokens([*self._ids, *ids]) - len(self._ids), 0)


def _calls_after(sent: int, deltas: Sequence[DeltaMessage]) -> list[DeltaToolCall]:
    """One delta for each call after the first `sent` calls, numbered from 0 as a client expects."""
    calls: dict[int, DeltaToolCall] = {}
    for part in (part for delta in deltas for part in delta.tool_calls if part.index >= sent):
        call = calls.setdefault(part.index, part)
        if call is not part and call.function and part.function:
            call.function.arguments = (call.function.arguments or "") + (part.function.arguments or "")
    return [call.model_copy(update={"index": index - sent}) for index, call in calls.items()]
