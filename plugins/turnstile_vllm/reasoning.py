"""Asking vLLM's reasoning parser where a reply's answer begins."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.reasoning import ReasoningParser
from vllm.v1.engine.async_llm import AsyncLLM

from turnstile.inflight.turn import Turn
from turnstile.stops.reply import Reasoning


@dataclass(frozen=True, slots=True)
class Thoughts:
    """How to tell a request's reasoning from its answer."""

    follow: Callable[[Sequence[int]], Reasoning]
    """Takes a prompt, and returns the object that follows the reasoning of one reply to it."""
    end: str | None = None
    """The marker that closes a thought."""


FindThoughts = Callable[[Turn, dict[str, Any] | None], Thoughts | None]
"""Takes a turn and vLLM's arguments for its reasoning parser. Returns None if its stops fire anywhere."""


def parsed_thoughts(
    engine: AsyncLLM, parser: type[ReasoningParser] | None, markers: Collection[int]
) -> FindThoughts:
    def find(turn: Turn, arguments: dict[str, Any] | None) -> Thoughts | None:
        if parser is None or arguments is None or turn.options.stops.in_reasoning:
            return None

        def new_parser() -> ReasoningParser:
            return parser(engine.renderer.get_tokenizer(), model_config=engine.model_config, **arguments)

        return Thoughts(
            lambda prompt: _ParsedReasoning(new_parser(), prompt, markers), new_parser().reasoning_end_str
        )

    return find


class _ParsedReasoning:
    """Follows a reply with a second parser, separate from the one that formats it, until the reasoning ends.

    It reads the parser's deltas, and does not only ask whether the reasoning has ended, because a model may
    never open a thought at all.
    """

    def __init__(self, parser: ReasoningParser, prompt: Sequence[int], markers: Collection[int]) -> None:
        parser.set_prompt_token_ids(prompt)
        self._over = self._answering = parser.is_reasoning_end(prompt)
        if not self._over:
            parser.adjust_initial_state_from_prompt(prompt)
        self._parser = parser
        self._markers = markers
        self._text = ""
        self._tokens: list[int] = []

    def answer_in(self, token: int, text: str) -> int | None:
        if not self._over:
            return self._ask(token, text)
        return 0 if self._answering else self._past_blank(text, 0)

    def _ask(self, token: int, text: str) -> int | None:
        parser, before, known = self._parser, self._text, self._tokens
        tokens = [*known, token]
        delta = parser.extract_reasoning_streaming(before, before + text, text, known, tokens, [token])
        if parser.engine_based_streaming:  # Such a parser keeps its own state, and needs only the new token.
            self._over = parser.has_engine_confirmed_reasoning_end()
        else:
            self._text, self._tokens = before + text, tokens
            self._over = parser.is_reasoning_end_streaming(tokens, [token])

        start = max(len(text) - len(delta.content), 0) if delta and delta.content else None
        if self._over:
            self._answering = False
            return None if start is None else self._past_blank(text, start)
        if start is not None or (delta and delta.reasoning):
            self._answering = start is not None
            return start
        # The parser is holding the text back, or it was a marker.
        return 0 if self._answering and token not in self._markers else None

    def _past_blank(self, text: str, start: int) -> int | None:
        """Where the answer starts in `text`. The white space after a thought is not part of the answer."""
        rest = text[start:].lstrip()
        self._answering = bool(rest)
        return len(text) - len(rest) if rest else None
