"""Whether this process should run on our platform."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import EntryPoint, entry_points

from vllm import envs, platforms
from vllm.plugins import PLATFORM_PLUGINS_GROUP

NAME = "turnstile"


def is_needed() -> bool:
    # With VLLM_PLUGINS unset vLLM loads every installed plugin, which is not the user asking for this one.
    allowed = envs.VLLM_PLUGINS or []
    if NAME not in allowed:
        return False
    # vLLM prefers a plugin to its own platforms, CUDA and the CPU build included, and dies if two answer.
    if any(_answers(probe) for probe in platforms.builtin_platform_plugins.values()):
        return False
    others = (e for e in entry_points(group=PLATFORM_PLUGINS_GROUP) if e.name in allowed and e.name != NAME)
    return not any(_answers(partial(_ask, entry)) for entry in others)


def _ask(entry: EntryPoint) -> object:
    return entry.load()()


def _answers(probe: Callable[[], object]) -> bool:
    try:
        return probe() is not None
    except Exception:
        # vLLM runs the same probe, logs the failure and counts it as a no.
        return False
