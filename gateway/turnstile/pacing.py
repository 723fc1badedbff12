"""Pauses in long work, so that one request does not keep the event loop from serving the others."""

import asyncio
from collections.abc import Sized

_MANY_MESSAGES = 1000
_BATCH = 256
_ITERATIONS_PER_TOKEN = 10


async def let_others_run() -> None:
    """Yield to the event loop several times, as a token needs several iterations to reach its client."""
    for _ in range(_ITERATIONS_PER_TOKEN):
        await asyncio.sleep(0)


async def pause_if_many(messages: Sized) -> None:
    if not isinstance(messages, str) and len(messages) > _MANY_MESSAGES:
        await let_others_run()


async def pause_now_and_then(place: int, count: int) -> None:
    """Call before each of `count` short pieces of work. `place` is the index of the piece."""
    if count > _BATCH and place % _BATCH == 0:
        await let_others_run()


async def wait_in_line(place: int) -> None:
    """Stagger tasks that all start together, so that other requests run between one batch and the next."""
    for _ in range(place // _BATCH):
        await let_others_run()
