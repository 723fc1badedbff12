"""Whether this process should run on our platform."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import EntryPoint, entry_points

from vllm import envs, platforms
from vllm.plugins import PLATFORM_PLUGINS_GROUP

from turnstile import settings
from turnstile.errors import StartError
from turnstile_vllm.releases import HAS_CPU_RUNNER

NAME = "turnstile"


def is_needed() -> bool:
    # If VLLM_PLUGINS is unset, vLLM loads every installed plugin. That does not mean that the user wants this
    # one.
    allowed = envs.VLLM_PLUGINS or []
    if NAME not in allowed:
        return False
    # vLLM prefers a plugin to its own platforms, even to CUDA and its CPU build, and it fails if two plugins
    # offer a platform. So offer ours only if there is no other.
    if any(_answers(probe) for probe in platforms.builtin_platform_plugins.values()):
        return False
    others = (e for e in entry_points(group=PLATFORM_PLUGINS_GROUP) if e.name in allowed and e.name != NAME)
    return not any(_answers(partial(_ask, entry)) for entry in others)


def obstacle() -> str | None:
    """Why the plugin must stay off even though it is needed, or None."""
    # Raising here would make vLLM log a traceback. A wrong setting stops the start a moment later anyway.
    with suppress(StartError):
        if not settings.load().cpu_fallback:
            return "the setting cpu_fallback is false"
    return None if HAS_CPU_RUNNER else "Turnstile's CPU plugin needs vLLM 0.34 or later"


def _ask(entry: EntryPoint) -> object:
    return entry.load()()


def _answers(probe: Callable[[], object]) -> bool:
    try:
        return probe() is not None
    except Exception:
        # vLLM runs the same probe, logs the failure and counts it as a no.
        return False
