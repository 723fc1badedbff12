"""The servers to compare: the same checkpoint, scripted worker and flags behind three frontends."""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.support.checkpoint import write_checkpoint
from tests.support.server import PUPPET, Server
from tests.support.stock import stock

FLAGS = [*PUPPET, "--max-num-seqs", "256", "--max-num-batched-tokens", "131072"]
STOCK, RUST, TURNSTILE = "stock", "rust", "turnstile"


@contextmanager
def fleet(*names, flags=(), **settings):
    with TemporaryDirectory() as temporary, ExitStack() as running:
        root = Path(temporary)
        model = write_checkpoint(root / "checkpoint", context=131072)
        bare = stock(root)
        ways = {STOCK: bare, RUST: bare | {"VLLM_USE_RUST_FRONTEND": 1}, TURNSTILE: settings}
        servers = {}
        for name in names:
            (root / name).mkdir()
            servers[name] = Server(root / name, *FLAGS, *flags, model=model, cpu_plugin=True, **ways[name])
            running.callback(servers[name].kill)
        yield {name: server.ready("/health") for name, server in servers.items()}


def frontend(server):
    """The process that speaks HTTP."""
    parent = psutil.Process(server.process.pid)
    return next((child for child in parent.children() if "vllm-rs" in child.name()), parent)
