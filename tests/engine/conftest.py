import json

import pytest

from tests.conftest import FLAGS
from tests.support.apis import CHATS, PATHS
from tests.support.server import BIN, FORKED, KEY, NEW_KEY, Server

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


@pytest.fixture(params=PATHS)
def api(request):
    return request.param


@pytest.fixture(params=CHATS)
def chat_api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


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
