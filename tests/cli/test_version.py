import importlib.metadata
import os
import subprocess

import pytest

from tests.support.server import BIN


@pytest.mark.parametrize("words", [["--version"], ["check", "--help"]], ids=" ".join)
def test_it_imports_nothing_heavy(words):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    ran = subprocess.run([BIN / "turnstile", *words], env=environment, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert (ran.returncode, "typer" in imported) == (0, True)
    assert not imported & {"vllm", "torch", "transformers", "fastapi", "httpx"}


def test_both_versions_are_printed(turnstile):
    ours, theirs = map(importlib.metadata.version, ("vllm-turnstile", "vllm"))
    ran = turnstile("--version")
    assert (ran.status, ran.out) == (0, f"turnstile {ours}\nvllm {theirs}\n")


def test_a_missing_vllm_is_said_and_is_no_failure(turnstile, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version("gone" if name == "vllm" else name)
    )
    ran = turnstile("--version")
    assert (ran.status, ran.out.splitlines()[1]) == (0, "vllm is not installed")
