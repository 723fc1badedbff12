"""A real etcd and kube-apiserver. There is no kubelet and no controller, so no pod runs."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.ops.chart import CHART, RELEASE, run
from tests.support.processes import Process, eventually, free_port, program

# Stand-ins with no schema, since the real definitions come with their operators.
CUSTOM = {
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


class Cluster:
    def __init__(self, folder):
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.token = secrets.token_hex()
        self.certificate = folder / "apiserver.crt"
        self._kubeconfig = folder / "kubeconfig"
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))

    def kubectl(self, *arguments, **how):
        return run("kubectl", *arguments, kubeconfig=self._kubeconfig, **how)

    def helm(self, namespace, *arguments, **how):
        return run("helm", "--namespace", namespace, *arguments, kubeconfig=self._kubeconfig, **how)

    def deploy(self, verb, namespace, values, *flags, chart=CHART, **how):
        return self.helm(namespace, verb, RELEASE, chart, "--values", "-", *flags, given=values, **how)

    def get(self, namespace, kind, name=RELEASE):
        return json.loads(self.kubectl("--namespace", namespace, "get", kind, name, "--output=json").stdout)

    def create(self, manifest, *flags):
        self.kubectl("create", "--filename=-", *flags, given=manifest)

    def namespace(self):
        """A new one, which admits only restricted pods."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        return name


@contextmanager
def running_cluster(folder):
    cluster = Cluster(folder)
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    key, tokens = folder / "accounts.key", folder / "tokens.csv"
    run("openssl", "genrsa", "-out", key, 2048)
    tokens.write_text(f"{cluster.token},admin,admin,system:masters\n")
    etcd = [
        *(program("etcd"), f"--data-dir={folder / 'etcd'}", f"--initial-cluster=default={peers}"),
        *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
    ]
    apiserver = [
        *(program("kube-apiserver"), f"--etcd-servers={clients}", f"--secure-port={cluster.port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--cert-dir={folder}", f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *(f"--service-account-issuer={cluster.url}", "--service-cluster-ip-range=10.0.0.0/24"),
        "--disable-admission-plugins=ServiceAccount",  # It is a controller that makes the default account.
    ]
    with ExitStack() as stack:
        stack.enter_context(Process(etcd, folder / "etcd.log", {}))
        server = stack.enter_context(Process(apiserver, folder / "apiserver.log", {}))

        def ready():
            assert server.process.poll() is None, server.log
            with suppress(OSError, httpx.TransportError):
                trust = ssl.create_default_context(cafile=cluster.certificate)
                headers = {"Authorization": f"Bearer {cluster.token}"}
                return httpx.get(f"{cluster.url}/readyz", headers=headers, verify=trust).is_success

        eventually(ready, 180)
        cluster.create({"apiVersion": "v1", "kind": "List", "items": [*map(_definition, CUSTOM)]})
        cluster.kubectl("wait", "crd", "--all", "--for=condition=Established", "--timeout=120s")
        yield cluster


def _definition(kind):
    group, version = CUSTOM[kind].split("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
