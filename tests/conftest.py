import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoint import MODEL
from tests.support.server import FORKED, Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

FLAGS = [
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--trust-request-chat-template"),
    *("--max-num-seqs", "16", "--max-num-batched-tokens", "512", "--enable-prompt-tokens-details"),
    *("--middleware", "tests.support.inside.Inside"),
]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The scripted worker, with default settings but for short patience with slow clients."""
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, *FLAGS, **FORKED, TURNSTILE_STALL_TIME="2s", TURNSTILE_MAX_BODY_TIME="5s") as started:
        yield started


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """The real model, as `make serve` runs it."""
    folder = tmp_path_factory.mktemp("real_server")
    with Server(folder, "--enable-prompt-tokens-details", model=MODEL) as started:
        yield started
