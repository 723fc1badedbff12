"""The patches that exist only for speed. None changes a result, and `speedups: false` skips them all.

Each is a module with an `apply` function. If vLLM has changed anything that a speed-up uses, the server logs
one line and starts without that speed-up.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from turnstile import settings as configuration
from turnstile.errors import StartError
from turnstile.gateway import Gateway
from turnstile_vllm import compatibility, hooks, names

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.v1.engine.async_llm import AsyncLLM

    from turnstile_vllm.prompts import Prompts

logger = logging.getLogger(__name__)

_OF_ROUTES = ("validation",)
_OF_TURNS = ("bodies", "deltas", "excerpts", "packing", "hashing", "plain", "savings", "waking")
_BUILT_ON = {"deltas": ["runs"], "plain": ["runs"]}


@dataclass(frozen=True, slots=True)
class Serving:
    """The objects that serve a turn, which the speed-ups patch."""

    gateway: Gateway
    llm: "AsyncLLM"
    chat: "OpenAIServingChat"
    messages: "OpenAIServingChat"
    responses: "OpenAIServingResponses"
    prompts: "Prompts"


def prepare() -> None:
    """Install the hook that must be in place before any engine starts."""
    with suppress(StartError):  # A wrong setting is reported later, once we know that a server is starting.
        if configuration.load().speedups and not _why_skipped("hashing"):
            import_module(f"{__name__}.hashing").prepare()


def speed_up_routes(app: "FastAPI") -> None:
    _apply(_OF_ROUTES if configuration.load().speedups else (), app)


def speed_up_turns(serving: Serving) -> None:
    _apply(_OF_TURNS if serving.gateway.settings.speedups else (), serving)


def skipped() -> Iterator[str]:
    """A sentence for each speed-up that this vLLM does not allow."""
    return filter(None, map(_why_skipped, (*_OF_ROUTES, *_OF_TURNS)))


def _apply(speedups: tuple[str, ...], target: object) -> None:
    for name in speedups:
        if reason := _why_skipped(name):
            logger.info(reason)
        else:
            import_module(f"{__name__}.{name}").apply(target)


def _why_skipped(name: str) -> str | None:
    """None if the speed-up can be applied. Its module is imported only after its own imports were checked."""
    used = "\n".join(names.SPEEDUPS[one].strip() for one in (name, *_BUILT_ON.get(name, ())))
    fault = next(compatibility.faults(used), None) or next(
        hooks.faults(table=getattr(import_module(f"{__name__}.{name}"), "HOOKS", ())), None
    )
    return fault and f"The speed-up `{name}` is skipped: {fault}."
