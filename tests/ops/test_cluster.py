"""The chart against a real API server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.ops.chart import CHECK, DATABASE, EXAMPLES, RELEASE, bundled
from tests.support.processes import eventually

LEAST = {"model": "org/model"}
SCHEDULED = LEAST | {
    "ingress": {"enabled": True, "tlsSecret": "tls"},
    "service": {"sessionAffinity": "ClientIP"},
    "env": {"OMP_NUM_THREADS": 4},
    "envFrom": [{"secretRef": {"name": "more"}}],
    "extraVolumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "extraVolumeMounts": [{"name": "models", "mountPath": "/models"}],
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccountName": "llm",
    "nodeSelector": {"pool": "gpu"},
    "podLabels": {"team": "llm"},
    "podAnnotations": {"note": "kept"},
}
CASES = EXAMPLES | {"a model name alone": LEAST, "the other values": SCHEDULED}


@pytest.mark.parametrize("case", CASES)
def test_a_release_installs_upgrades_and_rolls_back(cluster, case):
    namespace = cluster.namespace()

    def state():
        pod = cluster.get(namespace, "deployment")["spec"]["template"]
        return pod, cluster.get(namespace, "configmap")["data"]["settings.yaml"]

    notes = cluster.deploy("install", namespace, CASES[case]).stdout
    assert ("there is no API key" in notes) == ("apiKeys" not in CASES[case])
    pod, settings = state()
    # A Deployment is admitted whatever its pods ask for; only a pod meets the security standard.
    metadata = {"name": "pod", "namespace": namespace}
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]})

    cluster.deploy("upgrade", namespace, CASES[case] | {"settings": {"stop": ["END"]}})
    new_pod, new_settings = state()
    assert "END" in new_settings
    assert new_pod != pod, "new settings would not restart the pods"

    cluster.helm(namespace, "rollback", RELEASE)
    assert state() == (pod, settings)


def test_moving_to_valkey_and_back_keeps_the_sqlite_volume(cluster):
    namespace = cluster.namespace()

    def state():
        spec = cluster.get(namespace, "deployment")["spec"]
        return spec["replicas"], spec["strategy"]["type"]

    def volume():
        return cluster.get(namespace, "pvc", f"{RELEASE}-store")["metadata"]

    cluster.deploy("install", namespace, LEAST)
    first = volume()["uid"]
    cluster.deploy("upgrade", namespace, EXAMPLES["ingress"])
    assert state() == (2, "RollingUpdate")
    cluster.helm(namespace, "rollback", RELEASE)
    assert state() == (1, "Recreate")
    cluster.helm(namespace, "uninstall", RELEASE)
    assert (volume()["uid"], volume().get("deletionTimestamp")) == (first, None)


def test_the_bundled_database_is_admitted_and_its_volume_outlives_the_release(cluster):
    namespace = cluster.namespace()
    watched = LEAST | {"monitoring": {"alerts": {"enabled": True}}, "networkPolicy": {"enabled": True}}
    placed = bundled(nodeSelector={"pool": "cpu"}, storageClass="fast")
    assert "no alert will fire" not in cluster.deploy("install", namespace, watched | placed).stdout
    pod = cluster.get(namespace, "statefulset", DATABASE)["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"pool": "cpu"}
    metadata = {"name": "pod", "namespace": namespace}
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})

    external = {"store": {"postgresql": {"existingSecret": "postgresql"}}}
    assert "no alert will fire" in cluster.deploy("upgrade", namespace, watched | external).stdout
    cluster.helm(namespace, "uninstall", RELEASE)
    volume = cluster.get(namespace, "pvc", pod["volumes"][0]["persistentVolumeClaim"]["claimName"])
    assert (volume["spec"]["storageClassName"], volume["metadata"].get("deletionTimestamp")) == ("fast", None)


@pytest.mark.parametrize(
    ("kind", "field", "source"),
    [("Secret", "stringData", "secretRef"), ("ConfigMap", "data", "configMapRef")],
)
def test_an_owner_header_from_env_from_is_not_exposed_either(cluster, kind, field, source):
    namespace = cluster.namespace()
    metadata = {"name": "more", "namespace": namespace}
    cluster.create({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: {"OWNER_HEADER": "X-Who"}})
    sources = [
        {source: {"name": "absent", "optional": True}},
        {source: {"name": "more"}, "prefix": "TURNSTILE_"},
    ]
    values = LEAST | {"ingress": {"enabled": True}, "envFrom": sources}
    assert "owner_header is X-Who" in cluster.deploy("install", namespace, values, check=False).stderr


def test_helm_test_starts_a_restricted_pod_and_fails_when_it_fails(cluster):
    namespace = cluster.namespace()
    mutual = {"extraArgs": ["--ssl-certfile=/tls.pem"], "tls": {"clientSecret": "client"}}
    cluster.deploy("install", namespace, SCHEDULED | mutual | {"service": {"headless": True}})

    def pods():
        return cluster.kubectl("--namespace", namespace, "get", "pods", "--output=name").stdout.split()

    assert pods() == []
    with ThreadPoolExecutor() as pool:
        testing = pool.submit(cluster.helm, namespace, "test", RELEASE, check=False)
        eventually(lambda: pods() or testing.done(), 120)
        failed = ["--subresource=status", "--patch", '{"status": {"phase": "Failed"}}']  # As a kubelet would.
        cluster.kubectl("--namespace", namespace, "patch", "pod", CHECK, *failed)
    assert testing.result().returncode == 1
    assert "Phase:          Failed" in testing.result().stdout


@pytest.mark.parametrize("reuse", ["--reuse-values", "--reset-then-reuse-values"])
@pytest.mark.parametrize("example", ["single", "production"])
def test_a_release_of_the_first_chart_upgrades_with_its_own_values(cluster, released, example, reuse):
    namespace, values = cluster.namespace(), (released / f"examples/{example}.yaml").read_text()
    cluster.deploy("install", namespace, yaml.safe_load(values), chart=released)
    cluster.deploy("upgrade", namespace, {}, reuse)
    pod = cluster.get(namespace, "deployment")["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 365


def test_one_that_is_exposed_with_an_owner_header_upgrades_once_it_says_who_sets_that(cluster, released):
    namespace, reuse = cluster.namespace(), "--reset-then-reuse-values"
    values = LEAST | {"ingress": {"enabled": True}, "settings": {"owner_header": "X-Tenant"}}
    cluster.deploy("install", namespace, values, chart=released)
    assert "ownerHeaderSetBy" in cluster.deploy("upgrade", namespace, {}, reuse, check=False).stderr
    cluster.deploy("upgrade", namespace, {}, reuse, "--set=ownerHeaderSetBy=proxy")
