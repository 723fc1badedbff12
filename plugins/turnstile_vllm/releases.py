"""All that differs between the supported releases of vLLM.

Each difference is chosen by version, and not by trying a name, so that a name which a later release drops
is reported by the start-up check instead of being taken for an old release.
"""

import sys
from typing import TYPE_CHECKING

from vllm import envs

from turnstile.launch import vllm_series

if TYPE_CHECKING:  # The CPU plugin reads this module before vLLM has a platform, which the engine needs.
    from vllm.v1.engine.async_llm import AsyncLLM

SERIES = vllm_series()

HAS_CPU_RUNNER = SERIES >= (0, 34)
"""Whether vLLM has the model runner that the CPU plugin builds on."""


def collects_stats(llm: "AsyncLLM") -> bool:
    """Whether requests are timed. Before 0.35, tracing alone did not turn that on."""
    return llm.collect_stats if SERIES >= (0, 35) else llm.log_stats


def max_stop_ids() -> int:
    """How many stop ids a request may give the engine."""
    return envs.VLLM_MAX_STOP_TOKEN_IDS if SERIES >= (0, 35) else sys.maxsize
