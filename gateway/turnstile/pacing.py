"""Sharing the event loop."""

import asyncio
from collections.abc import Sized

_MANY = 1000
_AT_ONCE = 256
_TURNS_A_TOKEN = 10


async def let_others_run() -> None:
    """Between two long stretches of work. A token needs several turns of the loop to reach its client."""
    for _ in range(_TURNS_A_TOKEN):
        await asyncio.sleep(0)


async def pause_if_many(messages: Sized) -> None:
    if not isinstance(messages, str) and len(messages) > _MANY:
        await let_others_run()


async def pause_now_and_then(place: int, count: int) -> None:
    """For `count` short pieces of work, one after another."""
    if count > _AT_ONCE and place % _AT_ONCE == 0:
        await let_others_run()


async def wait_in_line(place: int) -> None:
    """For tasks that all start together, so that others run after every few of them."""
    for _ in range(place // _AT_ONCE):
        await let_others_run()
