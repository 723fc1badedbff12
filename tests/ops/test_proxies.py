"""Streams through nginx, set up as the manual says, and through Traefik, reading the chart's Ingress."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.ops.chart import EXAMPLES, RELEASE
from tests.ops.proxies import IngressController, Nginx
from tests.ops.traffic import read_until, streaming
from tests.support.apis import PATHS, ask, events_of, post, read, request_body, user
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import KEY

PATIENCE = 16
"""Seconds of silence that a proxy bears: the server's keep-alive of 10, and room for a busy machine."""


@pytest.fixture(scope="module")
def nginx(server, tmp_path_factory):
    with Nginx(tmp_path_factory.mktemp("nginx"), server, PATIENCE) as started:
        yield started.ready()


@pytest.fixture(scope="module")
def traefik(server, cluster, tmp_path_factory):
    namespace = cluster.namespace()
    service = EXAMPLES["ingress"]["service"] | {"port": server.port}
    cluster.deploy("install", namespace, {"model": "m", "ingress": {"enabled": True}, "service": service})
    # An endpoint may not be on loopback, but an external name may.
    outside = json.dumps({"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}})
    cluster.kubectl("--namespace", namespace, "patch", "service", RELEASE, "--patch", outside)
    with IngressController(tmp_path_factory.mktemp("traefik"), cluster, namespace, PATIENCE) as started:
        yield started.ready()


@pytest.fixture(params=["nginx", "traefik"])
def proxy(request):
    return request.getfixturevalue(request.param)


def connect(proxy):
    """A client that sends a path as it is written, and can hang up before it has an answer."""
    return closing(http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=120))


@pytest.mark.parametrize("api", ["chat", "completions", "messages"])
def test_tokens_arrive_one_by_one(server, proxy, api):
    # The whole reply fits in one of nginx's buffers, so with buffering on nothing would come until its end.
    script = say(" one two three", step_ms=700)
    with streaming(proxy, script, api, max_tokens=10) as lines:
        read_until(lines, " one")
        assert not server.events(script, "end")
    server.emitted(script)


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_reaches_the_engine(server, proxy, stream):
    before = server.metric("turnstile_aborts_total", cause="disconnect")
    script = say(step_ms=20)
    body = json.dumps(request_body("chat", script, stream=stream, max_tokens=4000))
    with connect(proxy) as client:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        client.request("POST", PATHS["chat"], body, headers)
        server.given(script)
    # Or it could be the proxy's own timeout that ended the request.
    assert server.emitted(script) < PATIENCE * 1000 / 20 / 2
    eventually(lambda: server.metric("turnstile_aborts_total", cause="disconnect") > before)


def test_a_slow_first_token_outlives_the_idle_timeout(server, nginx, traefik):
    """All at once, since they share the one slow step. Unstreamed requests show that the timeouts bite."""
    slow = say("Hi", step_ms=(PATIENCE + 8) * 1000)
    with ThreadPoolExecutor(7) as pool:
        pool.submit(post, server, "chat", slow, max_tokens=1)
        server.given(slow)
        silent = [pool.submit(post, proxy, "chat", say("Late")) for proxy in (nginx, traefik)]
        streams = [
            (api, pool.submit(post, proxy, api, say("Late", "<|im_end|>"), stream=True))
            for proxy in (nginx, traefik)
            for api in ("chat", "completions")
        ]
    assert [future.result().status_code for future in silent] == [504, 504]
    for api, future in streams:
        assert ": keep-alive" in future.result().text
        assert read(api, events_of(future.result().text)).text.startswith("Late")


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/metrics"),
        ("GET", "/ready"),
        ("POST", "/invocations"),
        ("POST", "/tokenize"),
        ("GET", "/v1/../metrics"),
        ("GET", "/metrics/../v1/models"),
    ],
)
def test_routes_that_need_no_key_are_not_exposed(proxy, method, path):
    with connect(proxy) as client:
        client.request(method, path)
        assert client.getresponse().status == (401 if path.endswith("/v1/models") else 404)


def test_a_long_transcript_fits_through(proxy):
    padding = {"x": "x" * 2**21}
    answer = ask(proxy, "chat", say("Yes", "<|im_end|>"), messages=[user("Hi")], unknown_field=padding)
    assert answer.text == "Yes"


def test_the_examples_affinity_gives_the_client_a_cookie(traefik):
    traefik.http.cookies.clear()
    assert "turnstile" in traefik.http.get("/v1/models").cookies
