"""Leaving the white space around tool calls out of a stream, as vLLM does for an unstreamed reply.

In a stream, vLLM would turn the line breaks between a thought and a call into a message. That message would
be stored, so a conversation's history would depend on whether its turns were streamed.
"""

from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage


class WithoutBlanks:
    """Wraps a parser. It holds white space back until text follows, and drops it if the reply has calls."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser
        self._held = ""
        self._in_text = self._has_calls = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def parse_delta(self, *args: Any, finished: bool, **kwargs: Any) -> DeltaMessage | None:
        delta: DeltaMessage | None = self._parser.parse_delta(*args, finished=finished, **kwargs)
        if delta and delta.content and not self._in_text:
            self._held += delta.content
            self._in_text = not self._held.isspace()
            delta.content, self._held = (self._held, "") if self._in_text else (None, self._held)
        if delta and delta.tool_calls:
            self._held, self._in_text, self._has_calls = "", False, True
        if finished and self._held and not self._has_calls:
            delta = delta or DeltaMessage()
            delta.content = self._held
        return delta
