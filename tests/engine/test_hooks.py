"""The table of hooks both checks and installs."""

import pytest
from starlette.datastructures import State
from vllm.v1.engine.async_llm import AsyncLLM

from tests.support.server import ROOT
from turnstile.errors import StartError
from turnstile_vllm import hooks


def test_a_parameter_that_has_gone_stops_the_start(monkeypatch):
    monkeypatch.setattr(AsyncLLM, "shutdown", lambda self, seconds: None)
    with pytest.raises(StartError, match=r"AsyncLLM\.shutdown has no `timeout`"):
        hooks.check()


def test_so_does_an_attribute():
    with pytest.raises(StartError, match="State has no `online_renderer`"):
        hooks.check(State())


def test_only_the_table_reads_the_current_turn():
    sources = [*ROOT.glob("gateway/**/*.py"), *ROOT.glob("plugins/**/*.py")]
    assert [path.name for path in sources if "current_turn.get" in path.read_text()] == ["hooks.py"]
