import re

from prometheus_client import Counter, Gauge, Histogram

from tests.support.server import ROOT
from turnstile import metrics


def test_the_manual_lists_every_metric_and_label_value_and_no_other_metric():
    page = (ROOT / "docs/metrics.md").read_text()
    families = [
        family
        for value in vars(metrics).values()
        if isinstance(value, Counter | Gauge | Histogram)
        for family in value.collect()
    ]
    names = [family.name + ("_total" if family.type == "counter" else "") for family in families]
    assert sorted(re.findall(r"^\| `(turnstile_\w+)`", page, re.MULTILINE)) == sorted(names)
    labels = [sample.labels for family in families if family.type == "counter" for sample in family.samples]
    assert [value for label in labels for value in label.values() if f"`{value}`" not in page] == []
