"""The start-up check knows every name of vLLM's that the plugins use."""

import subprocess
import sys
from pathlib import Path

from tests.support.server import ROOT
from turnstile_vllm import names


def test_the_list_is_what_the_source_uses_today(tmp_path):
    command = [sys.executable, "-m", "tests.support.vllm_names", tmp_path / "names.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "names.py").read_text() == Path(names.__file__).read_text(), "Run `make names`."
