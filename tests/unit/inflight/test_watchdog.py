"""When a silent engine counts as stuck, on a clock that moves only when told to."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.unit.inflight.world import Loop
from turnstile.inflight import watchdog


@pytest.mark.parametrize(
    ("excused_until", "stuck_from"),
    [(0, 21), (100, 120), (float("inf"), 3620)],
    ids=["never excused", "patience starts afresh", "no excuse lasts for ever"],
)
def test_silence_counts_from_the_end_of_its_excuse(monkeypatch, excused_until, stuck_from):
    loop = Loop()
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=loop.time))
    dog = watchdog.Watchdog(asyncio.Event().wait, lambda: True, 19.5, lambda: loop.now <= excused_until)

    async def watch():
        watching = asyncio.create_task(dog.run())
        while not dog.stuck and loop.now < 4000:
            for _ in range(5):
                await asyncio.sleep(0)
            loop.now += 1
        watching.cancel()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(watch())
    assert loop.now == stuck_from
