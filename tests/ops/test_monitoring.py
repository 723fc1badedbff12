"""The dashboard, the alerts and the autoscaler's queries, in a real Prometheus."""

import json
import math
import re
from contextlib import suppress

import httpx
import pytest
from prometheus_client.metrics import MetricWrapperBase

from tests.ops.chart import CHART, EXAMPLES, NAMESPACE, RELEASE, bundled, render, run
from tests.ops.traffic import read_until, streaming
from tests.support.apis import ask
from tests.support.processes import Process, eventually, free_port, program
from tests.support.script import say
from tests.support.server import ROOT
from turnstile import metrics

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"] if panel["type"] != "row"}
OURS = {"namespace": NAMESPACE, "job": RELEASE}
"""What the Prometheus Operator labels a ServiceMonitor's targets with, as well as `pod`."""


@pytest.fixture(scope="module")
def rendered():
    monitoring = EXAMPLES["production"]["monitoring"]
    impatient = {"alerts": monitoring["alerts"] | {"unreadySeconds": 1200}}  # A history lasts half an hour.
    return render(EXAMPLES["production"] | {"monitoring": monitoring | impatient})


def alerts(rendered):
    (group,) = rendered.one("PrometheusRule")["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


@pytest.fixture(scope="module")
def query(server, rendered, tmp_path_factory):
    """Asks a Prometheus that has watched the server under a mixed load."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    (endpoint,) = rendered.one("ServiceMonitor")["spec"]["endpoints"]
    targets = {"targets": [f"127.0.0.1:{server.port}"], "labels": OURS | {"pod": "pod"}}
    job = {"job_name": "pods", "metrics_path": endpoint["path"], "static_configs": [targets]}
    (folder / "config").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    flags = [f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data"]

    def values(expression):
        response = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, timeout=60)
        return [
            (found["metric"], float(found["value"][1]))
            for found in response.raise_for_status().json()["data"]["result"]
        ]

    def scrapes():
        with suppress(httpx.HTTPError):
            return sum(count for _, count in values("sum_over_time(up[1h])"))
        return 0

    with Process([program("prometheus"), *flags, f"--web.listen-address={address}"], folder / "log", {}):
        server.http.get("/live")
        server.http.get("/ready")
        eventually(scrapes, 120)
        for _ in range(2):
            server.http.post("/v1/conversations", json={}).raise_for_status()
            ask(server, "chat", say("Hello", "<|im_end|>"))
            ask(server, "chat", say("Hello STOP"), stop="STOP", stream=True)
            ask(server, "chat", say(" again and", cycle=1, burst=8), max_tokens=4000)
        with streaming(server, abandoned := say("Hello", step_ms=20)) as lines:
            read_until(lines, "Hello")
            so_far = scrapes()
            eventually(lambda: scrapes() >= so_far + 2, 60)
        server.emitted(abandoned)
        so_far = scrapes()
        eventually(lambda: scrapes() >= so_far + 2, 60)
        yield values


def filled(expression):
    """As Grafana sends it."""
    return re.sub(r"\$(\w+)", lambda found: (OURS | {"__rate_interval": "10m"})[found[1]], expression)


@pytest.mark.parametrize("panel", PANELS)
def test_every_dashboard_query_returns_data(query, panel):
    for target in PANELS[panel]:
        results = query(filled(target["expr"]))
        assert results, target["expr"]
        for labels, value in results:
            assert math.isfinite(value), target["expr"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels.keys()


@pytest.mark.parametrize(
    ("panel", "causes"),
    [
        ("Replies by ending", {"end_of_turn", "stop", "repetition_detected", "disconnect"}),
        ("Generated tokens of aborted replies", {"repetition_detected", "disconnect"}),
    ],
)
def test_the_dashboard_shows_what_happened(query, panel, causes):
    assert {labels["cause"] for labels, rate in query(filled(PANELS[panel][0]["expr"])) if rate} == causes


def test_the_autoscaler_sees_the_load(query, rendered):
    triggers = rendered.one("ScaledObject")["spec"]["triggers"]
    found = {trigger["name"]: query(trigger["metadata"]["query"]) for trigger in triggers}
    assert {name: len(results) for name, results in found.items()} == {"running": 1, "waiting": 1}
    assert found["running"][0][1] > 0


def test_every_series_that_an_alert_reads_is_served(query, rendered):
    expressions = "".join(rule["expr"] for rule in alerts(rendered).values())
    # A healthy server has no 5xx; the rollout's tests see a stuck one count them.
    selectors = set(re.findall(r"[\w:]+{.*?}", expressions.replace("5xx", "2xx")))
    assert len(selectors) >= len(alerts(rendered))
    assert [selector for selector in selectors if not query(selector)] == []


LOOPS, ENDINGS = "turnstile_loops_total{}", 'turnstile_endings_total{cause="stop"}'
MADE, PROMPTS = "vllm:generation_tokens_total{}", "turnstile_prompt_cached_ratio_count{}"
ABANDONED = 'turnstile_aborted_generated_tokens_total{cause="disconnect"}'
CANCELLED = 'turnstile_aborted_generated_tokens_total{cause="cancelled"}'
ERRORS, NO_NOTE = "turnstile_store_errors_total{}", 'turnstile_history_fallbacks_total{reason="no_note"}'
FAILED_PROBES = 'http_requests_total{handler="/live", status="5xx"}'
SIZE, CAPACITY = "turnstile_store_size_bytes{}", "turnstile_store_capacity_bytes{}"
CLOSED, ESCAPED = "turnstile_loops_closed_total{}", "turnstile_escaped_prompts_total{}"
REPAIRED, READ = "turnstile_markers_repaired_total{}", "vllm:prompt_tokens_total{}"
LATE, LEFT = 'turnstile_aborts_total{cause="deadline"}', 'turnstile_aborts_total{cause="disconnect"}'
UNREAD = 'turnstile_aborted_prompt_tokens_total{cause="disconnect"}'
READY, UNREADY = (f'http_requests_total{{handler="/ready", status="{kind}xx"}}' for kind in "25")


def aborts(quick, slow):
    """So many a minute that take under 0.1 s, and so many that take several seconds."""
    counts = {"0.1": quick, "2.5": quick, "10.0": quick + slow, "+Inf": quick + slow}
    name = "turnstile_abort_release_seconds"
    buckets = {f'{name}_bucket{{le="{bound}"}}': f"0+{count}x30" for bound, count in counts.items()}
    return buckets | {f"{name}_count{{}}": f"0+{quick + slow}x30"}


def writes(quick, slow):
    """So many a minute that take under 0.1 s, and so many that take about a second."""
    counts = {"0.1": quick, "0.5": quick, "1.0": quick + slow, "+Inf": quick + slow}
    buckets = {
        f'turnstile_store_latency_seconds_bucket{{operation="write", le="{bound}"}}': f"0+{count}x30"
        for bound, count in counts.items()
    }
    return buckets | {'turnstile_store_latency_seconds_count{operation="write"}': f"0+{quick + slow}x30"}


# A sample a minute, in promtool's notation; and the alert, if any, that fires at the thirtieth.
HISTORIES = {
    "a tenth loop": ({LOOPS: "0+10x30", ENDINGS: "0+100x30"}, "TurnstileRepliesLoop", {}),
    "a hundredth loop": ({LOOPS: "0+1x30", ENDINGS: "0+100x30"}, None, {}),
    "one loop on a quiet day": ({LOOPS: "0x17 1x12", ENDINGS: "0x17 1x12"}, None, {}),
    "half abandoned": ({ABANDONED: "0+500x30", MADE: "0+1000x30"}, "TurnstileTokensWasted", {}),
    "a tenth abandoned": ({ABANDONED: "0+100x30", MADE: "0+1000x30"}, None, {}),
    "half cancelled on purpose": ({CANCELLED: "0+500x30", MADE: "0+1000x30"}, None, {}),
    "the store keeps failing": ({ERRORS: "0x24 5+5x5"}, "TurnstileStoreDown", {}),
    "the store failed once": ({ERRORS: "0x28 3x1"}, None, {}),
    "the store is nearly full": ({SIZE: "900x30", CAPACITY: "1000x30"}, "TurnstileStoreFilling", {}),
    "the store is half full": ({SIZE: "500x30", CAPACITY: "1000x30"}, None, {}),
    "the store was full for a moment": ({SIZE: "500x27 900x2", CAPACITY: "1000x30"}, None, {}),
    "a tenth of writes are slow": (writes(90, 10), "TurnstileStoreSlow", {"operation": "write"}),
    "a hundredth of writes are slow": (writes(99, 1), None, {}),
    "a few slow writes on a quiet day": (writes(1, 1), None, {}),
    "stuck, then restarted": ({FAILED_PROBES: "_x26 4 stale"}, "TurnstileEngineStuck", {"pod": "pod"}),
    "stuck again": ({FAILED_PROBES: "1x28 2 3"}, "TurnstileEngineStuck", {"pod": "pod"}),
    "stuck long ago": ({FAILED_PROBES: "1x30"}, None, {}),
    "half fall back": (
        {NO_NOTE: "0+50x30", PROMPTS: "0+100x30"},
        "TurnstileHistoryFallsBack",
        {"reason": "no_note"},
    ),
    "a few fall back": ({NO_NOTE: "0+2x30", PROMPTS: "0+100x30"}, None, {}),
    "a tenth of thoughts are closed": ({CLOSED: "0+10x30", ENDINGS: "0+100x30"}, "TurnstileThoughtsLoop", {}),
    "a hundredth of thoughts are closed": ({CLOSED: "0+1x30", ENDINGS: "0+100x30"}, None, {}),
    "a tenth are late": (
        {LATE: "0+10x30", ENDINGS: "0+100x30"},
        "TurnstileRepliesCut",
        {"cause": "deadline"},
    ),
    "a hundredth are late": ({LATE: "0+1x30", ENDINGS: "0+100x30"}, None, {}),
    "a tenth hang up": ({LEFT: "0+10x30", ENDINGS: "0+100x30"}, None, {}),
    "half of prompts abandoned": (
        {UNREAD: "0+50000x30", READ: "0+100000x30"},
        "TurnstilePromptsAbandoned",
        {},
    ),
    "a tenth of prompts abandoned": ({UNREAD: "0+10000x30", READ: "0+100000x30"}, None, {}),
    "one prompt abandoned on a quiet day": ({UNREAD: "0x17 30000x12", READ: "0x17 30000x12"}, None, {}),
    "a tenth of aborts are slow": (aborts(90, 10), "TurnstileAbortsSlow", {"pod": "pod"}),
    "a hundredth of aborts are slow": (aborts(99, 1), None, {}),
    "a few slow aborts on a quiet day": (aborts(0, 1), None, {}),
    "a tenth spell a token": (
        {ESCAPED: "0+10x30", PROMPTS: "0+100x30"},
        "TurnstileControlTokensInPrompts",
        {},
    ),
    "a hundredth spell a token": ({ESCAPED: "0+1x30", PROMPTS: "0+100x30"}, None, {}),
    "every prompt resends a marker": (
        {REPAIRED: "0+100x30", PROMPTS: "0+100x30"},
        "TurnstileMarkersResent",
        {},
    ),
    "a tenth resend a marker": ({REPAIRED: "0+10x30", PROMPTS: "0+100x30"}, None, {}),
    "left paused": ({READY: "0+12x3 36x26", UNREADY: "_x4 12+12x26"}, "TurnstileNotReady", {"pod": "pod"}),
    "paused for ten minutes": ({READY: "0+12x20 240x9", UNREADY: "_x21 12+12x9"}, None, {}),
    "paused for most of each minute": ({READY: "0+2x30", UNREADY: "0+10x30"}, None, {}),
}


def check_alerts(rendered, folder, series, firing, labels):
    rules = folder / "rules.yaml"
    rules.write_text(json.dumps(rendered.one("PrometheusRule")["spec"]))
    inputs = [
        {"series": name.replace("{", f'{{namespace="{namespace}", job="{RELEASE}", pod="pod", '), "values": v}
        for name, v in series.items()
        for namespace in (NAMESPACE, "another")
    ]
    checks = []
    for name, rule in alerts(rendered).items():
        alert = {"exp_labels": OURS | labels | rule["labels"], "exp_annotations": rule["annotations"]}
        checks.append({"eval_time": "30m", "alertname": name, "exp_alerts": [alert] * (name == firing)})
    case = {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}
    (folder / "case.yaml").write_text(json.dumps({"rule_files": [str(rules)], "tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", folder / "case.yaml").stdout


@pytest.mark.parametrize("history", HISTORIES)
def test_an_alert_fires_for_its_trouble_and_for_nothing_else(rendered, history, tmp_path):
    check_alerts(rendered, tmp_path, *HISTORIES[history])


@pytest.mark.parametrize("factor", [0.95, 1.05], ids=["just under", "just over"])
@pytest.mark.parametrize(
    ("alert", "part", "whole", "share", "labels"),
    [
        ("TurnstileRepliesLoop", LOOPS, ENDINGS, 0.02, {}),
        ("TurnstileThoughtsLoop", CLOSED, ENDINGS, 0.02, {}),
        ("TurnstileRepliesCut", LATE.replace("deadline", "shutdown"), ENDINGS, 0.05, {"cause": "shutdown"}),
        ("TurnstileTokensWasted", ABANDONED.replace("disconnect", "repetition_detected"), MADE, 0.2, {}),
        ("TurnstilePromptsAbandoned", UNREAD, READ, 0.2, {}),
        ("TurnstileControlTokensInPrompts", ESCAPED, PROMPTS, 0.05, {}),
        ("TurnstileMarkersResent", REPAIRED, PROMPTS, 0.5, {}),
        ("TurnstileHistoryFallsBack", NO_NOTE, PROMPTS, 0.1, {"reason": "no_note"}),
    ],
)
def test_an_alert_on_a_share_fires_only_over_its_default_limit(
    rendered, tmp_path, alert, part, whole, share, labels, factor
):
    series = {part: f"0+{100_000 * share * factor:.0f}x30", whole: "0+100000x30"}
    check_alerts(rendered, tmp_path, series, alert if factor > 1 else None, labels)


def test_by_default_the_alerts_have_these_waits_windows_limits_and_severities():
    rules = alerts(render({"monitoring": {"alerts": {"enabled": True}}}))
    unusual = {"TurnstileStoreDown": "3m", "TurnstileEngineStuck": None, "TurnstileNotReady": "3600s"}
    assert {name: rule.get("for") for name, rule in rules.items() if rule.get("for") != "10m"} == unusual
    usual = "".join(rule["expr"] for name, rule in rules.items() if name not in unusual)
    assert set(re.findall(r"\[(\w+)\]", usual)) == {"15m"}
    assert re.findall(r"histogram_quantile\((\S+), .* > (\S+)", usual) == [("0.95", "1"), ("0.95", "0.25")]
    assert {name for name, rule in rules.items() if rule["labels"]["severity"] == "info"} == {
        "TurnstileThoughtsLoop",
        "TurnstileControlTokensInPrompts",
        "TurnstileMarkersResent",
    }


@pytest.mark.parametrize(
    ("store", "given", "size", "fires"),
    [
        ({}, "", 10**12, False),
        ({}, "1.5Gi", 0.81 * 1.5 * 2**30, True),
        ({}, "1.5Gi", 0.79 * 1.5 * 2**30, False),
        (bundled(size="2T"), "", 0.81 * 2e12, True),
        (bundled(size="2T"), "", 0.79 * 2e12, False),
        (bundled(size="2T"), "500M", 0.81 * 5e8, True),
    ],
)
def test_a_store_that_reports_no_capacity_is_held_to_the_one_in_the_values(
    store, given, size, fires, tmp_path
):
    rendered = render(store | {"monitoring": {"alerts": {"enabled": True, "storeCapacity": given}}})
    series = {SIZE: f"{size:.0f}x30", CAPACITY: "0x30"}
    check_alerts(rendered, tmp_path, series, "TurnstileStoreFilling" if fires else None, {})


def test_every_alert_is_fired_above_and_says_what_to_do(rendered):
    assert {firing for _, firing, _ in HISTORIES.values() if firing} == alerts(rendered).keys()
    assert all(rule["annotations"]["action"] for rule in alerts(rendered).values())


def test_every_metric_is_on_the_dashboard_in_an_alert_and_in_the_manual(rendered):
    ours = [found for found in vars(metrics).values() if isinstance(found, MetricWrapperBase)]
    names = {family.name for metric in ours for family in metric.describe()}
    texts = {
        "dashboard": " ".join(target["expr"] for targets in PANELS.values() for target in targets),
        "alerts": " ".join(rule["expr"] for rule in alerts(rendered).values()),
        "manual": (ROOT / "docs/metrics.md").read_text(),
    }
    for where, text in texts.items():
        assert set(re.findall(r"\b(turnstile_\w+?)(?:_total|_bucket|_count|_sum)?\b", text)) == names, where


def test_every_alert_is_in_the_manual(rendered):
    manual = (ROOT / "docs/deployment.md").read_text()
    assert set(re.findall(r"^\| `(Turnstile\w+)`", manual, re.MULTILINE)) == alerts(rendered).keys()


def test_an_upgrade_that_reuses_values_gets_the_default_limits_of_newer_alerts():
    newer = dict.fromkeys(["cutShare", "abortSeconds", "unreadySeconds", "escapedShare", "repairedShare"])
    fresh, reused = (render({"monitoring": {"alerts": {"enabled": True} | own}}) for own in ({}, newer))
    assert alerts(reused) == alerts(fresh)
