"""The engines that this process sends requests to, by their data-parallel rank.

Without data parallelism there is one engine. With it, a process has every engine under internal load
balancing, its node's engines under hybrid balancing, and one engine under external balancing. So its first
engine need not have rank 0.
"""

import asyncio
from collections.abc import Collection

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient

_RECHECK_SECONDS = 1.0


def rank_of(identity: bytes) -> int:
    """vLLM addresses an engine by its identity, and labels its metrics with its rank."""
    return int.from_bytes(identity, "little")


class Ranks:
    def __init__(self, llm: AsyncLLM) -> None:
        assert isinstance(llm.engine_core, AsyncMPClient)
        self._client = llm.engine_core

    def all(self) -> list[int]:
        """The current ranks. Elastic scaling can change them at any time."""
        return [rank_of(identity) for identity in self._client.core_engines]

    async def ping(self, ranks: Collection[int] | None = None) -> bool:
        """Wait until each engine has handled all that it was sent. True if any is paused or asleep.

        vLLM's own `is_sleeping` does not serve, because it always asks every engine, and raises if they
        disagree.
        """
        asked = [one for one in self._client.core_engines if ranks is None or rank_of(one) in ranks]
        return any(await asyncio.gather(*map(self._ask, asked)))

    async def _ask(self, identity: bytes) -> bool:
        answer = asyncio.ensure_future(self._client._call_utility_async("is_sleeping", engine=identity))
        try:
            while identity in self._client.core_engines:  # An engine that was scaled away never answers.
                await asyncio.wait([answer], timeout=_RECHECK_SECONDS)
                if answer.done():
                    return bool(answer.result())
            return False
        finally:
            answer.cancel()
