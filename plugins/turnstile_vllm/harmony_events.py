"""Making a gpt-oss response's stream report the same built-in calls as the response itself."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.entrypoints.mcp.tool_server import ToolServer
from vllm.parser.harmony import Segment


class HarmonyEvents:
    def __init__(self, tools: ToolServer | None) -> None:
        self._browses = tools is not None and tools.has_tool("browser")

    def deltas(self, emit: Callable[..., list[Any]], segment: Segment, *args: Any) -> list[Any]:
        """Send no deltas for a search. It gets the events of a `web_search_call` once it is complete."""
        is_search = self._browses and (segment.recipient or "").startswith("browser.")
        return [] if is_search else emit(segment, *args)

    def reuse_ids(self, reuse: Callable[..., None], items: Sequence[Any], streamed: Sequence[Any]) -> None:
        """vLLM streams code as a call but stores it as reasoning, so give that item the call's id."""
        reuse(items, streamed)
        if [item.type for item in (*streamed, *items)] == ["code_interpreter_call", "reasoning"]:
            items[0].id = streamed[0].id
