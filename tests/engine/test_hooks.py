"""The table of hooks both checks and installs."""

import inspect
import re

import pytest
from starlette.datastructures import State
from vllm.v1.engine import core_client
from vllm.v1.engine.async_llm import AsyncLLM

from tests.support.server import ROOT
from turnstile.errors import StartError
from turnstile_vllm import compatibility, health, hooks, names, releases, speedups


def test_a_parameter_that_has_gone_stops_the_start(monkeypatch):
    monkeypatch.setattr(AsyncLLM, "shutdown", lambda self, seconds: None)
    with pytest.raises(StartError, match=r"AsyncLLM\.shutdown has no `timeout`"):
        hooks.check()


def test_so_does_an_attribute():
    with pytest.raises(StartError, match="State has no `online_renderer`"):
        hooks.check(State())


@pytest.mark.parametrize(
    "changed",
    [
        lambda self, timeout, force: None,
        lambda self, timeout, *, force=False: None,
        lambda self, force=False, timeout=None: None,
    ],
    ids=["added", "added by keyword", "moved"],
)
def test_so_does_a_parameter_that_the_handler_would_not_take(monkeypatch, changed):
    monkeypatch.setattr(AsyncLLM, "shutdown", changed)
    with pytest.raises(StartError, match=r"shutdown has parameters that Lifecycle\.shutdown does not take"):
        hooks.check()


class Base:
    declared: int

    def __init__(self, size):
        self.assigned = size

    def method(self, first, *, flag=False):
        return self.only_read

    @staticmethod
    def static(first):
        pass


class Derived(Base):
    pass


def function(state):
    state.server = None


@pytest.mark.parametrize(
    ("owner", "present", "missing"),
    [
        ("Derived", "declared assigned method", "only_read size"),
        (
            "Derived",
            "method(_) method(first,flag) method(*)",
            "method() method(_,_) method(_,other) method(*,other)",
        ),
        ("Derived", "static(_)", "static() static(_,_)"),
        ("function", "server", "state"),
    ],
)
def test_names_and_calls_are_checked_without_an_instance(monkeypatch, owner, present, missing):
    monkeypatch.setattr(compatibility, owner, globals()[owner], raising=False)
    assert list(compatibility.faults(f"{compatibility.__name__}:{owner} {present}")) == []
    assert len(list(compatibility.faults(f"{compatibility.__name__}:{owner} {missing}"))) == len(
        missing.split()
    )


def test_every_fault_is_counted_and_the_first_are_named():
    faults = compatibility.faults("vllm.gone a\nvllm:Gone a\nvllm envs a b c d e")
    with pytest.raises(StartError, match=r"no vllm\.gone; there is no vllm:Gone; .*vllm:c; and 2 more\.$"):
        compatibility.require(faults)


def test_the_names_excused_on_this_release_are_those_that_it_lacks(monkeypatch):
    monkeypatch.setattr(compatibility, "ABSENT", set())
    assert set(compatibility.faults(names.SERVER)) == {f"there is no {name}" for name in releases.ABSENT}


def test_every_call_on_an_engine_is_known_to_the_probes_or_known_to_be_quick():
    quick = (
        "check_health_generate checkpoint_state execute_dummy_batch get_supported_tasks get_weight_version "
        "is_scheduler_paused is_sleeping list_loras reset_encoder_cache reset_mm_cache set_weight_version"
    )
    within_a_scaling = "commit_prepared_elastic_ep reinitialize_distributed"
    called = set(re.findall(r'call_utility\w*_async\(\s*"(\w+)"', inspect.getsource(core_client)))
    assert called - {*health._BLOCKING, *health._MODES, *quick.split()} == set(within_a_scaling.split())


@pytest.mark.parametrize(
    ("owner", "name", "speedup"),
    [("vllm.outputs", "RequestOutput", "deltas"), ("starlette.requests.Request", "json", "bodies")],
)
def test_a_part_that_only_a_speedup_needs_does_not_stop_the_start(monkeypatch, owner, name, speedup):
    before = set(speedups.skipped())
    monkeypatch.delattr(f"{owner}.{name}")
    assert not [*compatibility.faults(names.SERVER), *hooks.faults()]
    assert any(
        f"`{speedup}` is skipped" in line and name in line for line in set(speedups.skipped()) - before
    )


def test_only_the_table_reads_the_current_turn():
    sources = [*ROOT.glob("gateway/**/*.py"), *ROOT.glob("plugins/**/*.py")]
    assert [path.name for path in sources if "current_turn.get" in path.read_text()] == ["hooks.py"]
