"""Rendering the chart, and doing for its pod what a kubelet would."""

import json
import os
import re
import signal
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import yaml

from tests.support.postgres import Postgres, unprivileged
from tests.support.processes import Process, eventually, program
from tests.support.server import BIN, PUPPET, ROOT, Server, environment, http_client

CHART = ROOT / "helm" / "turnstile"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(CHART.glob("examples/*.yaml"))}
RELEASE, NAMESPACE = "turnstile", "llm"
SERVER, DATABASE, CHECK = "turnstile", "turnstile-postgresql", "turnstile-check"

# A forked engine, and the model registry's cache that the other servers use, each save importing vLLM again.
QUICK_START = {
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_CACHE_ROOT": str(Path("~/.cache/vllm").expanduser()),
    "OMP_NUM_THREADS": 1,
}
FLAGS = [*PUPPET, "--kv-cache-memory-bytes", "32M"]  # Four servers run at once.


def run(name, *arguments, given=None, kubeconfig=os.devnull, check=True):
    """The environment is bare, so that nothing can find the developer's own cluster."""
    with TemporaryDirectory() as home:
        done = subprocess.run(
            [program(name), *map(str, arguments)],
            input=json.dumps(given),
            env={"KUBECONFIG": str(kubeconfig), "HOME": home},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def certificate(folder):
    """A self-signed one, as a TLS Secret holds it. It names no address that a test connects to."""
    files = {name: folder / name for name in ("tls.crt", "tls.key")}
    flags = ["-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=elsewhere"]
    run("openssl", "req", *flags, "-out", files["tls.crt"], "-keyout", files["tls.key"])
    return files


def template(values, *, release=RELEASE, check=True):
    flags = ["--namespace", NAMESPACE, "--kube-version", "1.34.0", "--values", "-"]
    return run("helm", "template", release, CHART, *flags, given={"model": "org/model"} | values, check=check)


class Manifests(list):
    def all(self, kind):
        return [manifest for manifest in self if manifest["kind"] == kind]

    def one(self, kind):
        (manifest,) = self.all(kind)
        return manifest

    def of(self, name):
        """Those of the server, of the bundled database, or of `helm test`."""
        return Manifests(m for m in self if m["metadata"]["labels"]["app.kubernetes.io/name"] == name)

    @property
    def template(self):
        (workload,) = self.all("Deployment") or self.all("StatefulSet") or self.all("Pod")
        return workload["spec"].get("template", workload)

    @property
    def pod(self):
        return self.template["spec"]

    @property
    def container(self):
        return self.pod["containers"][0]

    def volume_at(self, path):
        (mount,) = [mount for mount in self.container["volumeMounts"] if mount["mountPath"] == path]
        (volume,) = [volume for volume in self.pod["volumes"] if volume["name"] == mount["name"]]
        return volume

    def mount(self, root, secrets):
        """Lays the volumes out under `root`, and gives the container's variables, pointed there."""
        paths = tuple(mount["mountPath"] for mount in self.container["volumeMounts"])
        maps = {found["metadata"]["name"]: found["data"] for found in self.all("ConfigMap")}
        for path in paths:
            Path(f"{root}{path}").mkdir(parents=True, exist_ok=True)
            if source := self.volume_at(path).get("configMap"):
                for name, content in maps[source["name"]].items():
                    Path(f"{root}{path}", name).write_text(content)
            if source := self.volume_at(path).get("secret"):
                for name, file in secrets[source["secretName"]].items():
                    Path(f"{root}{path}", name).write_bytes(file.read_bytes())
        variables = {}
        for variable in self.container["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                value = secrets[reference["name"]][reference["key"]]
            else:
                value = re.sub(f"(?:^|(?<=^sqlite:///))(?={'|'.join(paths)})", str(root), variable["value"])
            variables[variable["name"]] = value
        return variables

    def command(self, variables):
        """The container's, with `$(NAME)` and `$$` expanded."""
        return [
            re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables[found[1]] if found[1] else "$", word)
            for word in self.container["command"] + self.container["args"]
        ]


def bundled(**own):
    """The values that run the bundled PostgreSQL."""
    own = {"enabled": True, "password": {"existingSecret": "postgresql"}} | own
    return {"store": {"postgresql": {"bundled": own}}}


def render(values, **how):
    return Manifests(filter(None, yaml.safe_load_all(template(values, **how).stdout)))


def probe_passes(container, probe, root):
    """As a kubelet asks: with no key, on a new connection, and believing any certificate."""
    action = container[f"{probe}Probe"]
    if "exec" in action:
        name, *words = action["exec"]["command"]
        assert name == "python3"
        paths = [mount["mountPath"] for mount in container["volumeMounts"]]
        words = [f"{root}{word}" if word in paths else word for word in words]
        return subprocess.run([sys.executable, *words], capture_output=True).returncode == 0
    get = action["httpGet"]
    (port,) = [port["containerPort"] for port in container["ports"] if port["name"] == get["port"]]
    with suppress(httpx.TransportError, ssl.SSLError):
        url = f"{get.get('scheme', 'HTTP').lower()}://127.0.0.1:{port}{get['path']}"
        return httpx.get(url, timeout=120, verify=False).is_success
    return False


def helm_test(manifests, port, root, secrets):
    """Runs the command and environment of the release's test against the server on that port."""
    own, service = manifests.of(CHECK), manifests.of(SERVER).one("Service")
    variables = own.mount(root, secrets)
    paths = tuple(mount["mountPath"] for mount in own.container["volumeMounts"])
    name, *words = [f"{root}{word}" if word.startswith(paths) else word for word in own.command(variables)]
    host = f"//{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert host in words[1]
    words[1] = words[1].replace(host, f"//127.0.0.1:{port}")  # In place of the cluster's DNS.
    return subprocess.run([BIN / name, *words], env=variables, capture_output=True, text=True, timeout=600)


class Pod(Server):
    """The rendered command and environment, as a process."""

    def __init__(self, folder, manifests, secrets):
        self.folder = folder
        self.container = manifests.container
        self.grace = manifests.pod["terminationGracePeriodSeconds"]
        self._manifests, self._secrets = manifests, secrets
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        (served,) = manifests.of(SERVER).one("Service")["spec"]["ports"]
        self.port = self.ports[served["targetPort"]]
        self.url = f"{served.get('appProtocol', 'http')}://127.0.0.1:{self.port}"
        self.http = http_client(self.url, verify=False)
        (folder / "puppet.jsonl").touch()
        variables = manifests.mount(folder / "root", secrets)
        for service in manifests.of(DATABASE).all("Service"):  # In place of the cluster's DNS.
            host = f"@{service['metadata']['name']}:{service['spec']['ports'][0]['port']}/"
            port = manifests.of(DATABASE).container["ports"][0]["containerPort"]
            assert host in variables["TURNSTILE_STORE"]
            variables["TURNSTILE_STORE"] = variables["TURNSTILE_STORE"].replace(host, f"@127.0.0.1:{port}/")
        name, *words = manifests.command(variables)
        assert "--host=127.0.0.1" in words
        self._variables = environment(folder, **variables)
        Process.__init__(self, [BIN / name, *words], folder / "server.log", self._variables)

    def exec(self, name, *words, given=None):
        """As `kubectl exec` does."""
        command = [BIN / name, *words]
        return subprocess.run(command, env=self._variables, input=given, capture_output=True, text=True)

    def passes(self, probe):
        assert self.process.poll() is None, self.log
        return probe_passes(self.container, probe, self.folder / "root")

    def helm_test(self):
        return helm_test(self._manifests, self.port, self.folder / "check", self._secrets)

    def started(self):
        eventually(lambda: self.passes("startup"), 900, every=0.25)
        return self

    def terminate(self):
        """Only the container's first process gets the signal."""
        self.process.send_signal(signal.SIGTERM)

    def __enter__(self):
        return self


class DatabasePod(Postgres):
    """The bundled PostgreSQL's command and environment, on this machine's build of PostgreSQL."""

    def __init__(self, folder, manifests, secrets):
        program("postgres")
        own = manifests.of(DATABASE)
        self._probe = own.container["readinessProbe"]["exec"]["command"]
        self._variables = {"PATH": os.environ["PATH"]} | own.mount(folder, secrets)
        self.data = Path(self._variables["PGDATA"])
        command = own.command(self._variables)
        assert "--listen_addresses=127.0.0.1" in command
        Process.__init__(self, unprivileged(*command), folder / "postgres.log", self._variables)
        eventually(self._is_ready, 120)

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        return self.exec(*self._probe).returncode == 0

    def exec(self, *command):
        """As `kubectl exec` does."""
        return subprocess.run(command, env=self._variables, capture_output=True, text=True)
