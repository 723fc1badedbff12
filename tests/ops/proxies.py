"""nginx and Traefik, in front of servers on loopback."""

import json
import re
from contextlib import suppress

import httpx

from tests.support.processes import Process, eventually, free_port, program
from tests.support.server import ROOT, http_client


class Proxy(Process):
    """Has `http`, as a server does, so that `ask` takes either."""

    def __init__(self, command, log, port):
        super().__init__(command, log, {})
        self.port = port
        self.http = http_client(f"http://127.0.0.1:{port}")

    def ready(self):
        def routes():
            assert self.process.poll() is None, self.log
            with suppress(httpx.TransportError):
                return self.http.get("/v1/models").is_success

        eventually(routes, 120)
        return self


class Nginx(Proxy):
    """Runs the configuration in the manual, with other ports and another timeout."""

    def __init__(self, folder, server, patience):
        port = free_port()
        (site,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
        for old, new in {
            "listen 80;": f"listen 127.0.0.1:{port};",
            "127.0.0.1:8000": f"127.0.0.1:{server.port}",
            "proxy_read_timeout 1h;": f"proxy_read_timeout {patience}s;",
        }.items():
            assert old in site
            site = site.replace(old, new)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {paths}\n{site} }}"
        )
        command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        super().__init__(command, folder / "nginx.log", port)


class Traefik(Proxy):
    def __init__(self, folder, *flags):
        port = free_port()
        command = [
            *(program("traefik"), "--global.checknewversion=false", "--global.sendanonymoususage=false"),
            *(f"--entrypoints.web.address=127.0.0.1:{port}", "--providers.providersthrottleduration=100ms"),
        ]
        super().__init__([*command, *flags], folder / "traefik.log", port)


class IngressController(Traefik):
    """Traefik, serving the Ingresses of one namespace."""

    def __init__(self, folder, cluster, namespace, patience, *flags):
        provider = "--providers.kubernetesingress"
        super().__init__(
            folder,
            *(f"{provider}.endpoint={cluster.url}", f"{provider}.token={cluster.token}"),
            *(f"{provider}.certauthfilepath={cluster.certificate}", f"{provider}.namespaces={namespace}"),
            f"{provider}.allowexternalnameservices=true",
            f"--serverstransport.forwardingtimeouts.responseheadertimeout={patience}s",
            f"--entrypoints.web.transport.respondingtimeouts.readtimeout={patience}s",
            *flags,
        )


class Balancer(Traefik):
    """Traefik, taking its servers in turn, with no affinity and no retries."""

    def __init__(self, folder):
        self.pods = []
        self._routes = folder / "routes"
        self._routes.mkdir()
        api = f"127.0.0.1:{free_port()}"
        self._service = f"http://{api}/api/http/services/pods@file"
        flags = [f"--providers.file.directory={self._routes}", f"--entrypoints.traefik.address={api}"]
        super().__init__(folder, *flags, "--api.insecure=true")

    def route_to(self, pods):
        self.pods = pods
        servers = [{"url": pod.url} for pod in pods]
        routers = {"v1": {"rule": "PathPrefix(`/v1/`)", "service": "pods", "entryPoints": ["web"]}}
        config = {"http": {"routers": routers, "services": {"pods": {"loadBalancer": {"servers": servers}}}}}
        draft = self._routes.parent / "draft"
        draft.write_text(json.dumps(config))
        draft.replace(self._routes / "routes.yaml")

        def routed():
            with suppress(httpx.HTTPError):
                return set(httpx.get(self._service).raise_for_status().json().get("serverStatus", ()))

        eventually(lambda: routed() == {pod.url for pod in pods}, 120)
        self.ready()
