"""What the gateway needs of an engine. `turnstile_vllm.engine` provides it for vLLM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from turnstile.inflight.thinking import ThinkingBudget
from turnstile.stops.endings import Cause, Ending
from turnstile.stops.reply import Reply


@dataclass(eq=False, slots=True)
class Choice:
    """One reply that the engine generates. A turn has several with `n` > 1, a batch, or built-in tools."""

    index: int
    prompt: Sequence[int]
    reply: Reply
    engine_id: str
    engine_group: str
    """The engine's name for all the choices of one prompt."""
    admitted: bool = False
    """Whether it has been sent to the engine. An abort that reached the engine before it would be lost."""
    ending: Ending | None = None
    ended_at: float | None = None
    engine_rank: int | None = None
    """The data-parallel engine that runs it, if this process chose among several."""
    logprobs: list[float | None] | None = None
    """The log-probability of each token, if the turn is recorded. None for a token that was not sampled."""
    thinking_budget: ThinkingBudget | None = None
    kept: bool = False
    """Whether its text is stored even if the client hangs up, as under `on_disconnect: keep`."""
    find_marker: Callable[["Choice"], Sequence[int]] | None = None
    """Returns the ids that close its open thought, or none if the engine could not continue after them."""
    forced: Sequence[int] = ()
    """The ids that were inserted to close its looping thought, if any."""


class Engine(Protocol):
    def abort(self, choices: Sequence[Choice], cause: Cause) -> None:
        """Stop generating choices that have just been ended. A connected client gets their text so far."""

    async def reject(self, kv_transfer_params: Mapping[str, Any] | None, headers: Mapping[str, str]) -> None:
        """A request was refused, so free whatever a prefill server is holding for it."""

    def trouble(self) -> str | None:
        """Why the engine cannot serve: "dead" or "stuck". None if it can."""

    def suspension(self) -> str | None:
        """How an admin call has suspended the engine: "paused", "sleeping" or "scaling". Otherwise None."""

    async def close(self) -> None: ...


class NoEngine:
    """The `Engine` of a server that has none, because it only renders prompts."""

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
