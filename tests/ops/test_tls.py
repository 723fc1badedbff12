"""The chart for a server that speaks TLS. Here that is uvicorn, to which vLLM hands its --ssl flags."""

import json
import ssl
from contextlib import contextmanager
from threading import Thread

import pytest
import uvicorn
from starlette.responses import Response

from tests.ops.chart import CHECK, EXAMPLES, RELEASE, certificate, helm_test, probe_passes, render, template
from tests.ops.proxies import IngressController
from tests.support.processes import eventually, free_port

PROBES = ("startup", "readiness", "liveness")
TLS = ["--ssl-certfile", "/tls/tls.crt", "--ssl-keyfile", "/tls/tls.key"]
EVERYTHING = EXAMPLES["production"] | {"ingress": {"enabled": True}}


@contextmanager
def paused_server(files, **options):
    """Gives its port. It answers 200 to everything but /ready."""

    async def app(scope, receive, send):
        await Response(status_code=503 if scope["path"] == "/ready" else 200)(scope, receive, send)

    options |= {"ssl_certfile": files["tls.crt"], "ssl_keyfile": files["tls.key"], "log_config": None}
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", free_port(), lifespan="off", **options))
    thread = Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield server.config.port
    finally:
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize(
    ("values", "secure"),
    [
        ({"extraArgs": TLS}, True),
        ({"extraArgs": ["--ssl-certfile=/tls/a=b.pem"]}, True),
        ({"extraArgs": ["--ssl_certfile", "/tls/both.pem", "--ssl-cert-reqs", 1]}, True),
        ({"extraArgs": ["--ssl_certfile=/tls/both.pem"]}, True),
        ({"extraArgs": ["--ssl-certf", "/tls/both.pem"]}, True),
        ({"extraArgs": ["--config", "/etc/vllm.yaml"], "tls": {"enabled": True}}, True),
        ({"extraArgs": [*TLS[:2], "--ssl-certfile="]}, False),
        ({"extraArgs": ["--ssl-ca-certs", "/tls/ca.crt", "--served-model-name=--ssl-certfile"]}, False),
        ({"extraArgs": None, "tls": None}, False),
    ],
)
def test_everything_that_calls_the_server_uses_its_protocol(values, secure):
    rendered = render(EVERYTHING | values)
    service, check = rendered.one("Service"), rendered.of(CHECK).container["args"]
    (endpoint,) = rendered.one("ServiceMonitor")["spec"]["endpoints"]
    uses_tls = {probe: rendered.container[f"{probe}Probe"]["httpGet"].get("scheme") for probe in PROBES} | {
        "monitor": endpoint.get("scheme"),
        "gateways": service["spec"]["ports"][0].get("appProtocol"),
        "traefik": "".join(service["metadata"].get("annotations", {}).values()),
        "nginx": "".join(rendered.one("Ingress")["metadata"].get("annotations", {}).values()),
        "test": check[0].partition(":")[0],
    }
    assert {(scheme or "http").lower() for scheme in uses_tls.values()} == {"https" if secure else "http"}
    assert ("--insecure" in check) == secure
    assert endpoint.get("tlsConfig") == ({"insecureSkipVerify": True} if secure else None)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"extraArgs": [*TLS, "--ssl-cert-reqs", 2]}, "Set tls.clientSecret"),
        ({"extraArgs": [*TLS, "--ssl_cert_reqs=1", "--ssl_cert_reqs=2"]}, "Set tls.clientSecret"),
        ({"tls": {"clientSecret": "client"}}, "give --ssl-certfile in extraArgs, or set tls.enabled"),
    ],
)
def test_values_under_which_no_probe_could_pass_are_refused(values, said):
    assert said in template(values, check=False).stderr


def test_prometheus_and_the_gateway_verify_the_server_given_its_authority():
    tls = {"caConfigMap": "ca", "clientSecret": "client"}
    rendered = render(EVERYTHING | {"extraArgs": TLS, "tls": tls})
    assert rendered.one("ServiceMonitor")["spec"]["endpoints"][0]["tlsConfig"] == {
        "serverName": "turnstile.llm.svc",
        "ca": {"configMap": {"name": "ca", "key": "ca.crt"}},
        "cert": {"secret": {"name": "client", "key": "tls.crt"}},
        "keySecret": {"name": "client", "key": "tls.key"},
    }
    assert rendered.one("BackendTLSPolicy")["spec"] == {
        "targetRefs": [{"group": "", "kind": "Service", "name": rendered.one("Service")["metadata"]["name"]}],
        "validation": {
            "hostname": "turnstile.llm.svc",
            "caCertificateRefs": [{"group": "", "kind": "ConfigMap", "name": "ca"}],
        },
    }


def test_the_probes_give_a_client_certificate_where_a_kubelet_is_turned_away(tmp_path_factory):
    ours, client = (certificate(tmp_path_factory.mktemp("tls")) for _ in range(2))

    def passing(values, given=None):
        rendered = render({"extraArgs": TLS, "port": port} | values)
        rendered.mount(root := tmp_path_factory.mktemp("pod"), {"client": given})
        return [probe for probe in PROBES if probe_passes(rendered.container, probe, root)]

    mutual = {"extraArgs": [*TLS, "--ssl-cert-reqs=2"], "tls": {"clientSecret": "client"}}
    with paused_server(ours, ssl_cert_reqs=ssl.CERT_REQUIRED, ssl_ca_certs=client["tls.crt"]) as port:
        assert passing(mutual, client) == ["startup", "liveness"]
        assert passing(mutual, ours) == []
        assert passing({}) == []


def test_helm_test_gives_the_client_certificate(tmp_path_factory):
    ours, client = (certificate(tmp_path_factory.mktemp("tls")) for _ in range(2))
    rendered = render({"extraArgs": [*TLS, "--ssl-cert-reqs=2"], "tls": {"clientSecret": "client"}})
    with paused_server(ours, ssl_cert_reqs=ssl.CERT_REQUIRED, ssl_ca_certs=client["tls.crt"]) as port:
        admitted, refused = (
            helm_test(rendered, port, tmp_path_factory.mktemp("pod"), {"client": given}).stderr
            for given in (client, ours)
        )
    assert "does not answer as vLLM does" in admitted  # So it has read this server's empty answer.
    assert "If it wants a client certificate" in refused


def test_traefik_reaches_the_server_through_the_ingress(cluster, tmp_path):
    namespace = cluster.namespace()
    with paused_server(certificate(tmp_path)) as port:
        routes = {"ingress": {"enabled": True}, "httpRoute": EXAMPLES["production"]["httpRoute"]}
        values = {"model": "m", "extraArgs": TLS, "service": {"port": port}} | routes
        notes = cluster.deploy("install", namespace, values).stdout
        assert "https://localhost:8000/v1" in notes
        assert "tls.caConfigMap" in notes
        outside = json.dumps({"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}})
        cluster.kubectl("--namespace", namespace, "patch", "service", RELEASE, "--patch", outside)
        trusting = "--serverstransport.insecureskipverify=true"
        with IngressController(tmp_path, cluster, namespace, 60, trusting) as proxy:
            assert proxy.ready().http.get("/v1/models").headers["server"] == "uvicorn"
