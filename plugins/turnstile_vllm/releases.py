"""All that differs between the supported releases of vLLM.

Each difference is chosen by version, and not by testing for a name. If a later release drops a name, the
start-up check then reports it. Testing for the name would mistake that release for an old one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm import envs

from turnstile.launch import vllm_series

# These imports need a platform, and the CPU plugin imports this module before vLLM has one.
if TYPE_CHECKING:
    from vllm.parser.harmony import ChunkResult
    from vllm.v1.engine.async_llm import AsyncLLM

SERIES = vllm_series()

HAS_CPU_RUNNER = SERIES >= (0, 34)
"""Whether vLLM has the model runner that the CPU plugin builds on."""

UNREAD_ITEMS = () if SERIES >= (0, 35) else ("additional_tools", "tool_search_call", "tool_search_output")
"""The item types that this release accepts in validation, and then ignores."""

_NEW_IN = {
    "vllm.envs:VLLM_MAX_STOP_TOKEN_IDS": (0, 35),
    "vllm.parser.harmony:Segment.token_index": (0, 35),
    "vllm.v1.engine.async_llm:AsyncLLM.collect_stats": (0, 35),
}
ABSENT = {name for name, series in _NEW_IN.items() if series > SERIES}
"""The names that this release lacks and that we use only on others. The start-up check skips them."""


def collects_stats(llm: AsyncLLM) -> bool:
    """Whether requests are timed. Before 0.35, tracing alone did not turn that on."""
    return llm.collect_stats if SERIES >= (0, 35) else llm.log_stats


def max_stop_ids() -> int:
    """How many stop ids a request may give the engine.

    Before 0.35 vLLM does not check this, but its sampler has room for only 128, and crashes with more.
    """
    return envs.VLLM_MAX_STOP_TOKEN_IDS if SERIES >= (0, 35) else 128


def parse_harmony(
    process: Callable[[Sequence[int]], ChunkResult], ids: Sequence[int]
) -> tuple[ChunkResult, list[int]]:
    """The result of `process(ids)`, and the id that each of its segments came from.

    An id that the parser rejects gives no segment.
    """
    if SERIES >= (0, 35):
        result = process(ids)
        return result, [ids[one.token_index] for one in result.segments if one.token_index is not None]
    result, sources = process([]), []
    for token in ids:
        part = process([token])
        result.segments += part.segments
        result.reasoning_token_count += part.reasoning_token_count
        sources += [token] * len(part.segments)
    return result, sources
