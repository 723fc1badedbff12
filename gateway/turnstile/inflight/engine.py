"""What the gateway needs of an engine. `turnstile_vllm.engine` provides it for vLLM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from turnstile.inflight.thinking import ThinkingBudget
from turnstile.stops.endings import Cause, Ending
from turnstile.stops.reply import Reply


@dataclass(eq=False, slots=True)
class Choice:
    """One of a turn's replies; it has several with `n` > 1, several prompts, or built-in tools."""

    index: int
    prompt: Sequence[int]
    reply: Reply
    engine_id: str
    engine_group: str
    """The engine's name for all the choices of one prompt."""
    admitted: bool = False
    """Whether the engine has been sent it. An abort that got there first would be lost."""
    ending: Ending | None = None
    ended_at: float | None = None
    engine_rank: int | None = None
    """Which data-parallel engine has it, if this process chose among several."""
    logprobs: list[float | None] | None = None
    """The sampler's for each token, if the turn is recorded. None for a token that was not sampled."""
    thinking_budget: ThinkingBudget | None = None
    kept: bool = False
    """Whether its text is wanted even if its client hangs up."""
    find_marker: Callable[["Choice"], Sequence[int]] | None = None
    """Gives the ids that close its open thought, or none if the engine could not go on after them."""
    forced: Sequence[int] = ()
    """The ids with which its looping thought was closed, if it was."""


class Engine(Protocol):
    def abort(self, choices: Sequence[Choice], cause: Cause) -> None:
        """Stop work on choices that have just been ended. A client that is still there gets their text."""

    async def reject(self, kv_transfer_params: Mapping[str, Any] | None, headers: Mapping[str, str]) -> None:
        """A request was refused, so free whatever a prefill server is holding for it."""

    def trouble(self) -> str | None:
        """Why it cannot serve: "dead" or "stuck". None if it can."""

    def suspension(self) -> str | None:
        """Why its operator keeps it from serving: "paused", "sleeping" or "scaling". None if it serves."""

    async def close(self) -> None: ...


class NoEngine:
    """For a server that only renders prompts."""

    def abort(self, choices: Sequence[Choice], cause: Cause) -> None:
        pass

    async def reject(self, kv_transfer_params: Mapping[str, Any] | None, headers: Mapping[str, str]) -> None:
        pass

    def trouble(self) -> str | None:
        return None

    def suspension(self) -> str | None:
        return None

    async def close(self) -> None:
        pass
