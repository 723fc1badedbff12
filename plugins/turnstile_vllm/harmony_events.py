"""Making the stream of a gpt-oss response tell of the same built-in calls that the response holds."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.entrypoints.mcp.tool_server import ToolServer
from vllm.parser.harmony import Segment


class HarmonyEvents:
    def __init__(self, tools: ToolServer | None) -> None:
        self._browses = tools is not None and tools.has_tool("browser")

    def deltas(self, emit: Callable[..., list[Any]], segment: Segment, *args: Any) -> list[Any]:
        """A search gets the events of a `web_search_call` once it is whole, and needs no others."""
        is_search = self._browses and (segment.recipient or "").startswith("browser.")
        return [] if is_search else emit(segment, *args)

    def reuse_ids(self, reuse: Callable[..., None], items: Sequence[Any], streamed: Sequence[Any]) -> None:
        """Code is streamed as a call and stored as a thought, to which the call's id has to lead."""
        reuse(items, streamed)
        if [item.type for item in (*streamed, *items)] == ["code_interpreter_call", "reasoning"]:
            items[0].id = streamed[0].id
