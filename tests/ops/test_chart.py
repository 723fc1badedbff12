"""What the chart renders, and what it refuses."""

import json
import os
import subprocess
import sys

import pytest

from tests.ops.chart import (
    CHART,
    CHECK,
    DATABASE,
    EXAMPLES,
    SERVER,
    bundled,
    render,
    run,
    template,
)
from tests.support.first_release import first_release
from turnstile import settings
from turnstile_vllm.command import SHUTDOWN_MARGIN

VALKEY = {"store": {"valkey": {"url": "valkey://valkey:6379"}}}
POSTGRESQL = {"store": {"postgresql": {"url": "postgresql://database/turnstile"}}}
SCALED = {"enabled": True, "prometheusUrl": "http://prometheus:9090"}
SECRETS = {
    "turnstile-keys": {"api-key": "one", "web": "two", "batch": "three", "rotated": '{"one": "old"}'},
    "hugging-face": {"token": "hf_token"},
    "valkey": {"url": "valkeys://:password@valkey"},
    "postgresql": {"url": "postgresql://user:password@database/turnstile", "password": "password"},
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_passes_helms_lint(example):
    flags = ["--strict", "--kube-version", "1.34.0", "--values", "-"]
    assert "[WARNING]" not in run("helm", "lint", CHART, *flags, given=EXAMPLES[example]).stdout


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"model": ""}, "Name the model to serve"),
        ({"replicaCount": 2}, "needs a Valkey URL"),
        ({"autoscaling": SCALED}, "needs a Valkey URL"),
        (VALKEY | {"autoscaling": {"enabled": True}}, "set autoscaling.prometheusUrl"),
        (VALKEY | {"autoscaling": SCALED | {"minReplicas": 9}}, "is above autoscaling.maxReplicas"),
        (VALKEY | {"autoscaling": SCALED, "extraArgs": ["--disable-log-stats"]}, "turns off the metrics"),
        (VALKEY | {"modelCache": {"persistent": True}}, "needs modelCache.accessMode=ReadWriteMany"),
        ({"store": {"valkey": {"url": "redis://a", "existingSecret": "b"}}}, "not both"),
        ({"store": VALKEY["store"] | POSTGRESQL["store"]}, "store.postgresql.url or store.valkey.url, not"),
        ({"store": VALKEY["store"] | bundled()["store"]}, "or store.postgresql.bundled.enabled, not both"),
        (bundled(password={}), "set store.postgresql.bundled.password.existingSecret"),
        (bundled(image=None), "missing property 'image'"),
        ({"store": {"postgresql": {"url": "valkey://valkey"}}}, "/store/postgresql/url"),
        ({"apiKeys": {"rotatedKeys": "rotated"}}, "set apiKeys.existingSecret"),
        ({"apiKeys": {"existingSecret": "a", "rotatedKeys": "api-key"}}, "also in apiKeys.keys"),
        ({"apiKeys": {"existingSecret": "a", "rotatedKeys": '{"new": "old"}'}}, "/apiKeys/rotatedKeys"),
        ({"settings": {"rotated_keys": {"new": "old"}}}, "Set apiKeys.rotatedKeys instead"),
        ({"settings": {"encryption_keys": ["k" * 32]}}, "from a Secret, with envFrom"),
        ({"settings": {"commit_time": 90}}, "Set commitSeconds instead"),
        ({"monitoring": {"alerts": {"storeCapacity": "200GB"}}}, "/monitoring/alerts/storeCapacity"),
        ({"httpRoute": {"enabled": True}}, "set httpRoute.parentRefs"),
        ({"extraArgs": ["--port", 9000]}, "Set port instead"),
        ({"extraArgs": ["--shutdown_timeout=0"]}, "Set drainSeconds instead"),
        ({"settings": {"drain_time": 5}}, "Set drainSeconds instead"),
        ({"env": {"TURNSTILE_STORE": "none"}}, "Set store instead"),
        ({"replicas": 2}, "'replicas' not allowed"),
        ({"port": 70000}, "/port"),
        ({"drainSeconds": "5m"}, "/drainSeconds"),
        ({"store": {"valkey": {"url": "valkey:6379"}}}, "/store/valkey/url"),
        ({"httpRoute": {"timeout": "1 hour"}}, "/httpRoute/timeout"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, said):
    assert said in template(values, check=False).stderr


@pytest.mark.parametrize(
    ("example", "store", "max_time"),
    [
        ("single", "sqlite:///{root}/var/lib/turnstile/store.db", None),
        ("ingress", "valkey://valkey:6379", None),
        ("production", SECRETS["valkey"]["url"], 300),
    ],
)
def test_the_gateway_reads_its_settings_from_the_pod(example, store, max_time, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", render(EXAMPLES[example]).mount(tmp_path, SECRETS))
    loaded = settings.load()
    assert (loaded.store, loaded.max_time, loaded.drain_time) == (store.format(root=tmp_path), max_time, 300)


@pytest.mark.parametrize(
    ("values", "setting", "expected"),
    [
        (POSTGRESQL, "store", "postgresql://database/turnstile"),
        ({"store": {"valkey": {"existingSecret": "valkey"}}}, "store", SECRETS["valkey"]["url"]),
        (
            {"apiKeys": {"existingSecret": "turnstile-keys", "rotatedKeys": "rotated"}},
            "rotated_keys",
            {"one": "old"},
        ),
        ({"settings": {"store_cache_size": "2GiB"}}, "store_cache_size", 2**31),
        ({"store": {"postgresql": {"existingSecret": "postgresql"}}}, "store", SECRETS["postgresql"]["url"]),
    ],
)
def test_a_value_reaches_its_setting(values, setting, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", render(values).mount(tmp_path, SECRETS))
    assert getattr(settings.load(), setting) == expected


@pytest.mark.parametrize("store", [{}, VALKEY["store"]])
def test_an_upgrade_may_reuse_the_values_of_a_chart_that_had_no_postgresql(store):
    """`--reuse-values` leaves out the newer defaults, and so does a null."""
    values = {"store": store, "monitoring": {"alerts": {"enabled": True}}}
    alerts = {"enabled": True} | dict.fromkeys(["storeShare", "storeCapacity", "storeSeconds"])
    reused = {
        "commitSeconds": None,
        "apiKeys": {"rotatedKeys": None},
        "store": store | {"postgresql": None},
        "monitoring": {"alerts": alerts},
    }
    assert render(reused) == render(values)


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("single", {"VLLM_API_KEY": "one"}),
        ("production", {"API_KEY_0": "two", "API_KEY_1": "three", "HF_TOKEN": "hf_token"}),
    ],
)
def test_keys_and_tokens_come_from_secrets(example, expected, tmp_path):
    assert expected.items() <= render(EXAMPLES[example]).mount(tmp_path, SECRETS).items()


@pytest.mark.parametrize(("drain", "commit", "pause"), [(0, 0, 5), (200, 30, 10), (10**6, 10**6, 15)])
def test_the_grace_period_outlasts_the_pause_the_drain_and_the_commits(
    drain, commit, pause, tmp_path, monkeypatch
):
    rendered = render({"drainSeconds": drain, "commitSeconds": commit})
    monkeypatch.setattr(os, "environ", rendered.mount(tmp_path, SECRETS))
    loaded = settings.load()
    assert (loaded.drain_time, loaded.commit_time) == (drain, commit)
    assert rendered.container["lifecycle"]["preStop"]["sleep"]["seconds"] == pause
    assert rendered.pod["terminationGracePeriodSeconds"] > pause + drain + commit + SHUTDOWN_MARGIN


def test_by_default_a_pod_has_365_seconds_to_end_and_a_stuck_one_gets_no_drain():
    rendered = render({})
    pause = rendered.container["lifecycle"]["preStop"]["sleep"]["seconds"]
    stuck = rendered.container["livenessProbe"]["terminationGracePeriodSeconds"]
    assert (pause, rendered.pod["terminationGracePeriodSeconds"], stuck) == (15, 365, 20)


@pytest.mark.parametrize(
    ("probe", "path", "period", "seconds_to_fail"),
    [("startup", "/live", 5, 900), ("readiness", "/ready", 5, 10), ("liveness", "/live", 10, 60)],
)
def test_each_probe_asks_its_route_and_fails_after_its_time(probe, path, period, seconds_to_fail):
    found = render({"startupSeconds": 900}).container[f"{probe}Probe"]
    assert (found["httpGet"]["path"], found["periodSeconds"]) == (path, period)
    assert found["periodSeconds"] * found["failureThreshold"] == seconds_to_fail


def test_with_a_shared_store_a_new_pod_starts_first_and_an_unready_one_is_not_protected():
    rendered = render(VALKEY)
    rolling = rendered.one("Deployment")["spec"]["strategy"]["rollingUpdate"]
    assert rolling == {"maxSurge": 1, "maxUnavailable": 0}
    assert rendered.one("PodDisruptionBudget")["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow"


def test_every_pod_has_a_read_only_root():
    rendered = render(bundled())
    contexts = [rendered.of(name).container["securityContext"] for name in (SERVER, DATABASE, CHECK)]
    assert [context["readOnlyRootFilesystem"] for context in contexts] == [True] * 3


def test_values_reach_the_services_and_the_databases_volume():
    rendered = render(bundled(size="80Gi") | {"service": {"sessionAffinity": "ClientIP", "headless": True}})
    assert rendered.of(SERVER).one("Service")["spec"]["sessionAffinity"] == "ClientIP"
    assert "turnstile-headless" in [service["metadata"]["name"] for service in rendered.all("Service")]
    assert rendered.one("PersistentVolumeClaim")["spec"]["resources"]["requests"] == {"storage": "80Gi"}


@pytest.mark.parametrize(("version", "installs"), [("1.29.9", False), ("1.30.0", True)])
def test_the_chart_needs_kubernetes_1_30(version, installs):
    done = run("helm", "template", CHART, "--kube-version", version, "--set=model=org/model", check=False)
    assert (done.returncode == 0, "kubeVersion" in done.stderr) == (installs, not installs)


@pytest.mark.parametrize(
    ("count", "extra", "flags"),
    [
        (0, [], []),
        (1, ["--max-model-len", 1_000_000], ["--max-model-len", "1000000"]),
        (4, ["-cc", '{"mode": 0}'], ["--tensor-parallel-size=4", "-cc", '{"mode": 0}']),
        (4, ["--data_parallel_size=4"], ["--data_parallel_size=4"]),
        (4, ["-tp", "2", "-pp", "2"], ["-tp", "2", "-pp", "2"]),
    ],
)
def test_every_gpu_asked_for_is_used_unless_the_flags_say_how(count, extra, flags):
    container = render({"gpu": {"count": count}, "extraArgs": extra}).container
    assert container["args"] == ["org/model", "--host=0.0.0.0", "--port=8000", *flags]
    assert container["resources"].get("limits") == ({"nvidia.com/gpu": count} if count else None)


@pytest.mark.parametrize(
    ("values", "strategy", "made", "mounted"),
    [
        ({}, "Recreate", ["turnstile-store"], {"/var/lib/turnstile": "turnstile-store"}),
        (
            {"store": {"sqlite": {"existingClaim": "mine"}}, "modelCache": {"persistent": True}},
            "Recreate",
            ["turnstile-cache"],
            {"/var/lib/turnstile": "mine", "/home/vllm/.cache": "turnstile-cache"},
        ),
        (VALKEY, "RollingUpdate", [], {}),
        (POSTGRESQL, "RollingUpdate", [], {}),
        (bundled(), "RollingUpdate", ["turnstile-postgresql"], {}),
        (VALKEY | {"modelCache": {"existingClaim": "m"}}, "RollingUpdate", [], {"/home/vllm/.cache": "m"}),
    ],
)
def test_the_volumes_and_the_strategy_suit_the_store(values, strategy, made, mounted):
    rendered = render(values)
    volumes = {m["mountPath"]: rendered.volume_at(m["mountPath"]) for m in rendered.container["volumeMounts"]}
    assert volumes["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert rendered.one("Deployment")["spec"]["strategy"]["type"] == strategy
    assert [claim["metadata"]["name"] for claim in rendered.all("PersistentVolumeClaim")] == made
    assert mounted == {
        path: claim["claimName"]
        for path, volume in volumes.items()
        if (claim := volume.get("persistentVolumeClaim"))
    }


def test_the_route_exposes_only_v1_and_waits_for_a_long_reply():
    sticky = {"type": "Cookie", "sessionName": "turnstile"}
    route = {"enabled": True, "parentRefs": [{"name": "public"}], "sessionPersistence": sticky}
    rendered = render({"httpRoute": route, "service": {"port": 81}}, release="chat")
    service = rendered.one("Service")
    assert rendered.one("HTTPRoute")["spec"]["rules"] == [
        {
            "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],
            "backendRefs": [{"name": service["metadata"]["name"], "port": 81}],
            "timeouts": {"request": "1h", "backendRequest": "1h"},
            "sessionPersistence": sticky,
        }
    ]
    assert service["spec"]["ports"][0]["port"] == 81


def test_every_selector_finds_its_own_release_and_no_other():
    ours, theirs = (render(EXAMPLES["production"], release=release) for release in ("chat", "code"))

    def selects(rendered):
        pod = rendered.one("Deployment")["spec"]["template"]["metadata"]["labels"].items()
        service = rendered.one("Service")["metadata"]["labels"].items()
        return {
            ours.one("Service")["spec"]["selector"].items() <= pod,
            ours.one("PodDisruptionBudget")["spec"]["selector"]["matchLabels"].items() <= pod,
            ours.one("NetworkPolicy")["spec"]["podSelector"]["matchLabels"].items() <= pod,
            ours.one("ServiceMonitor")["spec"]["selector"]["matchLabels"].items() <= service,
        }

    assert (selects(ours), selects(theirs)) == ({True}, {False})


def test_the_server_and_the_bundled_database_are_never_selected_for_each_other():
    rendered = render(EXAMPLES["production"] | bundled())
    server, database = rendered.of(SERVER), rendered.of(DATABASE)

    def selected(labels):
        parts = (SERVER, DATABASE)
        return [n for n in parts if labels.items() <= rendered.of(n).template["metadata"]["labels"].items()]

    for name, own in ((SERVER, server), (DATABASE, database)):
        assert selected(own.one("Service")["spec"]["selector"]) == [name]
        assert selected(own.one("NetworkPolicy")["spec"]["podSelector"]["matchLabels"]) == [name]
    assert selected(server.one("PodDisruptionBudget")["spec"]["selector"]["matchLabels"]) == [SERVER]
    monitored = server.one("ServiceMonitor")["spec"]["selector"]["matchLabels"]
    assert not monitored.items() <= database.one("Service")["metadata"]["labels"].items()

    (way_in,) = database.one("NetworkPolicy")["spec"]["ingress"]
    (way_out,) = [rule for rule in server.one("NetworkPolicy")["spec"]["egress"] if "to" in rule]
    assert way_in["ports"] == way_out["ports"] == [{"port": 5432}]
    peers = [selected(peer["podSelector"]["matchLabels"]) for peer in way_in["from"] + way_out["to"]]
    assert peers == [[SERVER], [DATABASE]]


def test_long_names_give_each_release_a_database_that_kubernetes_can_name():
    releases = [render(bundled(), release="a" * 50 + end) for end in "bc"]
    names = {rendered.one("StatefulSet")["metadata"]["name"] for rendered in releases}
    assert [len(name) <= 52 for name in names] == [True, True]


def test_the_autoscaler_alone_sets_the_number_of_replicas():
    rendered = render(EXAMPLES["production"])
    deployment = rendered.one("Deployment")
    assert rendered.one("ScaledObject")["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]


def test_a_network_policy_with_no_peers_admits_only_its_namespace():
    policy = render({"networkPolicy": {"enabled": True}}).one("NetworkPolicy")["spec"]
    assert policy["ingress"] == [{"ports": [{"port": 8000}], "from": [{"podSelector": {}}]}]
    assert policy["policyTypes"] == ["Ingress"]


def test_each_release_has_a_dashboard_of_its_own():
    uids = set()
    for release in ("chat", "code"):
        rendered = render({"monitoring": {"dashboard": {"enabled": True}}}, release=release)
        (found,) = [m for m in rendered.all("ConfigMap") if "grafana_dashboard" in m["metadata"]["labels"]]
        (dashboard,) = map(json.loads, found["data"].values())
        chosen = {v["name"]: v["current"]["value"] for v in dashboard["templating"]["list"] if "current" in v}
        assert chosen == {"namespace": "llm", "job": f"{release}-turnstile"}
        uids.add(dashboard["uid"])
    assert len(uids) == 2


def test_the_production_example_closes_looping_thoughts(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", render(EXAMPLES["production"]).mount(tmp_path, SECRETS))
    assert settings.load().loop_in_reasoning == "close"
    assert "--reasoning-parser" in EXAMPLES["production"]["extraArgs"]


def asking(field, resource, amount=1):
    return {"gpu": {"count": 0}, "resources": {field: {resource: amount}}}


@pytest.mark.parametrize(
    ("values", "falls_back"),
    [
        ({}, False),
        ({"gpu": {"resource": "example.com/board"}}, False),
        (
            asking("limits", "example.com/board") | {"gpu": {"count": 0, "resource": "example.com/board"}},
            False,
        ),
        (asking("limits", "nvidia.com/mig-1g.10gb"), False),
        (asking("limits", "nvidia.com/GH100_H100_PCIE"), False),
        (asking("requests", "amd.com/gpu", "2"), False),
        (asking("limits", "gpu.intel.com/i915"), False),
        (asking("limits", "google.com/tpu", 4), False),
        (asking("limits", "habana.ai/gaudi"), False),
        (asking("limits", "aws.amazon.com/neuroncore"), False),
        (asking("limits", "huawei.com/Ascend910"), False),
        ({"settings": {"cpu_fallback": None}, "env": {"TURNSTILE_CPU_FALLBACK": ""}}, False),
        (EXAMPLES["cpu"], True),
        (asking("limits", "nvidia.com/gpu", "0"), True),
        (asking("limits", "hugepages-2Mi", "1Gi"), True),
        (asking("limits", "vpc.amazonaws.com/efa"), True),
        (asking("limits", "nvidia.com/hostdev"), True),
        ({"settings": {"cpu_fallback": True}}, True),
        ({"env": {"TURNSTILE_CPU_FALLBACK": True}}, True),
        ({"env": {"turnstile_cpu_fallback": "1"}}, True),
        (EXAMPLES["cpu"] | {"settings": {"cpu_fallback": False}}, False),
    ],
)
def test_a_pod_that_asks_for_an_accelerator_may_not_fall_back_unless_the_values_say(
    values, falls_back, tmp_path, monkeypatch
):
    rendered = render(values)
    monkeypatch.setattr(os, "environ", variables := rendered.mount(tmp_path, SECRETS))
    assert settings.load().cpu_fallback is falls_back
    assert len(variables) == len(rendered.container["env"]), "a variable is given twice"


def test_an_image_of_the_first_release_loads_the_settings_of_a_pod_with_a_gpu(tmp_path):
    variables = render({"settings": {"max_time": 7}}).mount(tmp_path, SECRETS)
    variables["PYTHONPATH"] = first_release(tmp_path, "gateway")
    code = (
        "from turnstile import settings; print(settings.load().max_time, 'cpu_fallback' in settings.keys())"
    )
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert done.stdout == "7.0 False\n", done.stderr


OWNED = {"settings": {"owner_header": "X-Tenant"}}
ROUTE, INGRESS = {"httpRoute": EXAMPLES["production"]["httpRoute"]}, {"ingress": {"enabled": True}}
BALANCED, NODE_PORT = {"service": {"type": "LoadBalancer"}}, {"service": {"type": "NodePort"}}


@pytest.mark.parametrize(
    ("values", "way"),
    [
        (OWNED | ROUTE, "the HTTPRoute"),
        (OWNED | INGRESS | {"ownerHeaderSetBy": None}, "the Ingress"),
        (OWNED | BALANCED | {"env": {"TURNSTILE_OWNER_HEADER": ""}}, "the LoadBalancer Service"),
        ({"env": {"TURNSTILE_OWNER_HEADER": "X-Tenant"}} | NODE_PORT, "the NodePort Service"),
        ({"env": {"turnstile_owner_header": "X-Tenant"}} | INGRESS | ROUTE, "the HTTPRoute, the Ingress"),
    ],
)
def test_an_owner_header_is_not_exposed_until_the_values_say_who_sets_it(values, way):
    said = template(values, check=False).stderr
    assert f"X-Tenant would reach the server through {way}, so" in said
    assert "--set ownerHeaderSetBy=proxy" in said


@pytest.mark.parametrize(
    ("values", "removed"),
    [
        (OWNED, []),
        (ROUTE | {"settings": {"owner_header": None}, "ownerHeaderSetBy": "cluster"}, []),
        (OWNED | ROUTE | INGRESS | {"ownerHeaderSetBy": "proxy"}, []),
        (OWNED | ROUTE | BALANCED | {"ownerHeaderSetBy": "clients"}, []),
        (OWNED | ROUTE | {"ownerHeaderSetBy": "cluster"}, ["X-Tenant"]),
        (OWNED | ROUTE | {"ownerHeaderSetBy": "cluster", "env": {"TURNSTILE_OWNER_HEADER": "X-B"}}, ["X-B"]),
    ],
)
def test_the_route_removes_an_owner_header_that_only_the_cluster_sets(values, removed):
    rules = [rule for route in render(values).all("HTTPRoute") for rule in route["spec"]["rules"]]
    filters = [found for rule in rules for found in rule.get("filters", [])]
    assert [name for found in filters for name in found["requestHeaderModifier"]["remove"]] == removed


@pytest.mark.parametrize("way", [INGRESS, ROUTE | NODE_PORT])
def test_no_other_way_in_can_remove_an_owner_header(way):
    said = template(OWNED | way | {"ownerHeaderSetBy": "cluster"}, check=False).stderr
    assert "only an HTTPRoute can remove X-Tenant" in said


def test_the_tests_pod_is_let_in_but_is_not_taken_for_a_server_and_has_no_gpu():
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": []}}
    own = {"podLabels": {"app.kubernetes.io/name": SERVER}, "runtimeClassName": "nvidia", "affinity": apart}
    rendered = render(EXAMPLES["production"] | own)
    check, policy = rendered.of(CHECK), rendered.one("NetworkPolicy")["spec"]
    labels = check.template["metadata"]["labels"].items()
    selectors = [
        rendered.one("Service")["spec"]["selector"],
        rendered.one("PodDisruptionBudget")["spec"]["selector"]["matchLabels"],
        rendered.one("Deployment")["spec"]["selector"]["matchLabels"],
        policy["podSelector"]["matchLabels"],
    ]
    assert [selector for selector in selectors if selector.items() <= labels] == []
    *given, ours = policy["ingress"][0]["from"]
    assert given == EXAMPLES["production"]["networkPolicy"]["from"]
    assert ours["podSelector"]["matchLabels"].items() <= labels

    assert check.container["image"] == rendered.container["image"]
    assert check.container["resources"]["limits"].keys() == {"cpu", "memory"}
    assert check.pod["tolerations"] == rendered.pod["tolerations"]
    assert check.pod.keys().isdisjoint({"affinity", "runtimeClassName"})


@pytest.mark.parametrize(("keys", "inherits"), [({}, True), ({"existingSecret": "turnstile-keys"}, False)])
def test_the_tests_pod_gets_the_servers_secrets_only_if_its_key_may_be_among_them(keys, inherits):
    rendered = render({"apiKeys": keys, "envFrom": [{"secretRef": {"name": "more"}}]})
    assert ("envFrom" in rendered.of(CHECK).container) == inherits


def test_the_tests_pod_uses_the_first_key_and_an_owner_of_its_own_and_stays_until_the_next_test(tmp_path):
    check = render(OWNED | {"apiKeys": EXAMPLES["production"]["apiKeys"]}).of(CHECK)
    assert check.mount(tmp_path, SECRETS)["VLLM_API_KEY"] == SECRETS["turnstile-keys"]["web"]
    assert check.container["args"][-2:] == ["--header", "X-Tenant: turnstile-check"]
    assert check.template["metadata"]["annotations"]["helm.sh/hook-delete-policy"] == "before-hook-creation"


@pytest.mark.parametrize(("given", "seconds"), [(600, "600"), (None, "120")])
def test_a_slow_server_can_give_the_test_more_time(given, seconds):
    words = render({"checkSeconds": given}).of(CHECK).container["args"]
    assert words[words.index("--timeout") + 1] == seconds


def test_the_headless_service_lists_unready_pods_and_is_not_scraped():
    rendered = render(EXAMPLES["production"] | {"service": {"headless": True}, "fullnameOverride": "a" * 63})
    served, headless = rendered.all("Service")
    assert (headless["spec"]["clusterIP"], headless["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert headless["spec"]["selector"] == served["spec"]["selector"]
    assert len(headless["metadata"]["name"]) <= 63
    monitored = rendered.one("ServiceMonitor")["spec"]["selector"]["matchLabels"]
    assert not monitored.items() <= headless["metadata"]["labels"].items()
