"""Starts that are meant to fail."""

import subprocess

from tests.support.processes import free_port
from tests.support.server import BIN, environment

TURNSTILE, VLLM = [BIN / "turnstile", "serve"], [BIN / "vllm", "serve"]


def last_words(folder, command, *flags, **variables):
    ended = subprocess.run(
        [*command, folder / "no-model", "--host", "127.0.0.1", "--port", str(free_port()), *flags],
        env=environment(folder, VLLM_PLUGINS="turnstile", PYTHONPATH=folder, **variables),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode != 0
    assert "Traceback" not in ended.stdout + ended.stderr
    return ended.stderr.splitlines()[-1]
