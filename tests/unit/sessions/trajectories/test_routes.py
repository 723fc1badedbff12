"""The routes, behind proxies and under a root path."""

import math
from array import array

import httpx
import pytest
from fastapi import FastAPI

from tests.unit.history.chats import sampling, user
from tests.unit.history.models import CHATML
from tests.unit.sessions.trajectories import harness
from turnstile.api.install import install
from turnstile.sessions.owners import ANONYMOUS
from turnstile.sessions.trajectories.tree import Output

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("url", ["sqlite"], indirect=True)]


@pytest.fixture(scope="module", autouse=True)
def profile():
    """Derives the profile ahead of the test, because that runs an event loop of its own."""
    return CHATML.profile


@pytest.fixture
async def replica(store, monkeypatch):
    monkeypatch.setattr(harness, "OWNER", ANONYMOUS)
    async with harness.Replica(store) as started:
        yield started


def client_of(replica, root_path=""):
    app = FastAPI(root_path=root_path)
    app.get("/v1/models")(lambda: "models")
    install(app)
    app.state.turnstile = replica.gateway
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://pod:8000")


@pytest.mark.parametrize(
    ("root_path", "prefix", "headers", "public"),
    [
        ("", "", {}, "http://pod:8000"),
        ("", "", {"Host": "[::1]:81"}, "http://[::1]:81"),
        ("", "", {"Host": "llm", "X-Forwarded-Proto": "https", "X-Forwarded-Port": "443"}, "https://llm"),
        ("", "", {"X-Forwarded-Host": "llm, inner", "X-Forwarded-Proto": "https, http"}, "https://llm"),
        ("", "", {"X-Forwarded-Host": "llm", "X-Forwarded-Port": "8080"}, "http://llm:8080"),
        ("", "", {"X-Forwarded-Host": "llm:81", "X-Forwarded-Port": "8080"}, "http://llm:81"),
        ("", "", {"Forwarded": 'for=a;Host="llm:81";proto=https, host=inner'}, "https://llm:81"),
        ("", "", {"X-Forwarded-Prefix": "/ai/"}, "http://pod:8000/ai"),
        ("/ai", "", {}, "http://pod:8000/ai"),
        ("/ai", "/ai", {}, "http://pod:8000/ai"),
        ("/ai", "", {"X-Forwarded-Prefix": "/ai"}, "http://pod:8000/ai"),
        ("/ai", "/ai", {"X-Forwarded-Prefix": "/ai"}, "http://pod:8000/ai"),
        ("/ai", "/ai", {"X-Forwarded-Prefix": "/team"}, "http://pod:8000/team/ai"),
    ],
)
async def test_the_base_url_leads_back_the_way_that_the_client_came(
    replica, root_path, prefix, headers, public
):
    async with client_of(replica, root_path) as client:
        made = (await client.post(f"{prefix}/v1/trajectories", headers=headers)).json()
        below = f"/v1/trajectories/{made['id']}/v1"
        assert made["base_url"] == public + below
        assert (await client.get(f"{prefix}{below}/models")).json() == "models"


async def test_a_new_trajectory_reads_as_it_was_made(replica):
    async with client_of(replica) as client:
        made = (await client.post("/v1/trajectories", json={})).json()
        assert (await client.get(f"/v1/trajectories/{made['id']}")).json() == made
        assert "surplus" in (await client.post("/v1/trajectories", json={"surplus": 1})).text


async def test_a_long_trajectory_is_written_whole(replica):
    trajectory = await replica.create()
    said = await replica.turn(trajectory, [user("word " * 9000)], sampling("a " * 8000), sampling("b"))
    async with client_of(replica) as client:
        rollouts = (await client.get(f"/v1/trajectories/{trajectory}")).json()["rollouts"]
    assert [
        (rollout["token_ids"], rollout["logprobs"], sum(rollout["loss_mask"])) for rollout in rollouts
    ] == [(one.prompt + one.output, [None] * len(one.prompt) + one.logprobs, len(one.output)) for one in said]


async def test_a_logprob_that_json_cannot_hold_is_bounded_as_vllm_bounds_it(url):
    assert Output.of([1, 2, 3], [-math.inf, math.nan, -1]).logprobs == array("f", [-9999, -9999, -1])
