"""Sharing the event loop."""

import asyncio
from collections.abc import Sized

_MANY = 1000
_AT_ONCE = 128


async def let_others_run() -> None:
    """Between two long stretches of work. Not `sleep(0)`: a token needs several turns of the loop."""
    await asyncio.sleep(0.001)


async def pause_if_many(messages: Sized) -> None:
    if not isinstance(messages, str) and len(messages) > _MANY:
        await let_others_run()


async def wait_in_line(place: int) -> None:
    """For tasks that all start together, so that only a few do their work in each turn of the loop."""
    for _ in range(place // _AT_ONCE):
        await let_others_run()
