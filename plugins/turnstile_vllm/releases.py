"""All that differs between the supported releases of vLLM.

Each difference is chosen by version, and not by trying a name, so that a name which a later release drops
is reported by the start-up check instead of being taken for an old release.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm import envs

from turnstile.launch import vllm_series

if TYPE_CHECKING:  # The CPU plugin reads this module before vLLM has a platform, which these need.
    from vllm.parser.harmony import ChunkResult
    from vllm.v1.engine.async_llm import AsyncLLM

SERIES = vllm_series()

HAS_CPU_RUNNER = SERIES >= (0, 34)
"""Whether vLLM has the model runner that the CPU plugin builds on."""

UNREAD_ITEMS = () if SERIES >= (0, 35) else ("additional_tools", "tool_search_call", "tool_search_output")
"""The types of item that this release validates, and then makes nothing of."""

_NEW_IN = {
    "vllm.envs:VLLM_MAX_STOP_TOKEN_IDS": (0, 35),
    "vllm.parser.harmony:Segment.token_index": (0, 35),
    "vllm.v1.engine.async_llm:AsyncLLM.collect_stats": (0, 35),
}
ABSENT = {name for name, series in _NEW_IN.items() if series > SERIES}
"""The names that this module uses only on other releases, so that the start-up check passes over them."""


def collects_stats(llm: AsyncLLM) -> bool:
    """Whether requests are timed. Before 0.35, tracing alone did not turn that on."""
    return llm.collect_stats if SERIES >= (0, 35) else llm.log_stats


def max_stop_ids() -> int:
    """How many stop ids a request may give the engine.

    Before 0.35 nothing refuses more, but the sampler has room for only so many, and dies of the rest.
    """
    return envs.VLLM_MAX_STOP_TOKEN_IDS if SERIES >= (0, 35) else 128


def parse_harmony(
    process: Callable[[Sequence[int]], ChunkResult], ids: Sequence[int]
) -> tuple[ChunkResult, list[int]]:
    """What `process` makes of `ids`, and the id behind each of its segments. An id out of place has none."""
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
