import json

import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoint import MODEL
from tests.support.server import BIN, FORKED, KEY, NEW_KEY, Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

FLAGS = [
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--trust-request-chat-template"),
    *("--max-num-seqs", "16", "--max-num-batched-tokens", "512", "--enable-prompt-tokens-details"),
    *("--middleware", "tests.support.inside.Inside", "--enable-scale-out"),
]

SETTINGS = """
stop: FULL STOP
owner_header: X-Tenant
loop_guard: count
max_time: 8s
max_conversation_size: 64KiB
history:
  tokens: sampled
profile:
  prints_date: true
"""


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The scripted worker, with default settings but for short patience with slow clients."""
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, *FLAGS, **FORKED, TURNSTILE_STALL_TIME="2s", TURNSTILE_MAX_BODY_TIME="5s") as started:
        yield started


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A reasoning model with an operator's settings, started by plain `vllm serve`."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "settings.yaml").write_text(SETTINGS)
    with Server(
        folder,
        *(*FLAGS, "--reasoning-parser", "qwen3"),
        command=(BIN / "vllm", "serve"),
        VLLM_PLUGINS="turnstile",
        TURNSTILE_ROTATED_KEYS=json.dumps({NEW_KEY: KEY}),
        TURNSTILE_CONFIG=folder / "settings.yaml",
        **FORKED,
    ) as started:
        yield started


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """The real model, as `make serve` runs it."""
    folder = tmp_path_factory.mktemp("real_server")
    with Server(folder, "--enable-prompt-tokens-details", model=MODEL) as started:
        yield started
