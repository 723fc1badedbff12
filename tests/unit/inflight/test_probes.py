"""What the probes say of an engine that does not answer, on a clock that the test moves."""

import asyncio
import json
import time
from unittest.mock import Mock

import pytest
from vllm.v1.engine.core_client import AsyncMPClient

from turnstile.api.routes.status import live, ready
from turnstile.gateway import Gateway
from turnstile_vllm import health
from turnstile_vllm.engine import VllmEngine

STUCK_TIME = 20
ENGINE = b"\0\0"
SERVING, PAUSED = (200, "ready", 200, "live"), (503, "paused", 200, "live")
STUCK = (503, "stuck", 503, "stuck")


class Pod:
    """Its engine takes messages in order, and answers nothing but pings. So any other call blocks it."""

    def __init__(self, world):
        self.world, self.is_silent = world, False
        client = Mock(AsyncMPClient, client_index=0, client_count=1, core_engines=[ENGINE])
        client._call_utility_async = self.call
        self.llm = Mock(engine_core=client, errored=False)
        self.parallel = self.llm.vllm_config.parallel_config
        self.parallel.enable_elastic_ep = self.parallel.enable_fault_tolerance = False
        self.health = health.EngineHealth(self.llm, STUCK_TIME)
        self.over = asyncio.Event()
        engine = VllmEngine(self.llm, self.health)
        self.gateway = Gateway(world.gateway.settings, world.gateway.model, None, keyed=False, engine=engine)
        world.do(self.health.watch)

    async def call(self, method, *args, engine):
        self.is_silent |= method != "is_sleeping"
        if self.is_silent:
            await self.over.wait()
        return False

    def after(self, seconds):
        for _ in range(seconds):
            self.world.wait(1)
        answers = [self.world.run(probe(self.gateway)) for probe in (ready, live)]
        return tuple(part for one in answers for part in (one.status_code, json.loads(one.body)["status"]))


@pytest.fixture
def pod(world, monkeypatch):
    monkeypatch.setattr(time, "monotonic", world.loop.time)
    made = Pod(world)
    assert made.after(2) == SERVING
    yield made
    world.do(made.over.set)
    world.run(made.health.close())


@pytest.mark.parametrize(
    ("method", "soon"),
    [
        *((method, PAUSED) for method in ("collective_rpc", "checkpoint_prepare")),
        *(
            (method, SERVING)
            for method in ("add_lora", "profile", "compute_weight_checksums", "reset_prefix_cache")
        ),
    ],
)
def test_an_admin_call_that_blocks_the_engine_pauses_the_server_and_is_not_stuck(pod, method, soon):
    pod.world.start(pod.health.call(pod.call, method, engine=ENGINE))
    assert [pod.after(3), pod.after(STUCK_TIME - 4), pod.after(STUCK_TIME)] == [soon, soon, PAUSED]
    pod.world.do(pod.over.set)
    assert pod.after(0) == SERVING


@pytest.mark.parametrize("flag", [None, "enable_elastic_ep", "enable_fault_tolerance"])
@pytest.mark.parametrize("has_requests", [False, True])
def test_an_engine_that_may_be_waiting_for_its_peers_is_stuck_only_with_requests(pod, flag, has_requests):
    if flag:
        setattr(pod.parallel, flag, True)
    pod.llm.output_processor.has_unfinished_requests.return_value = has_requests
    pod.is_silent = True
    assert pod.after(2 * STUCK_TIME) == (PAUSED if flag and not has_requests else STUCK)


def test_a_dead_engine_fails_both_probes(pod):
    pod.llm.errored = True
    assert pod.after(0) == (503, "dead", 503, "dead")


def test_a_retired_rank_is_not_ready_and_is_not_restarted(pod, monkeypatch):
    monkeypatch.setattr(health, "get_elastic_ep_rank_retired", lambda: True)
    pod.llm.errored = pod.is_silent = True
    assert pod.after(2 * STUCK_TIME) == (503, "scaling", 200, "live")


def test_a_draining_server_is_not_restarted_for_a_stuck_engine(pod):
    pod.is_silent = True
    pod.world.run(pod.gateway.inflight.drain(30))
    assert pod.after(2 * STUCK_TIME) == (503, "draining", 200, "live")
