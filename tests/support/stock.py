"""vLLM without the gateway, to compare with."""

import os
from contextlib import ExitStack, contextmanager

from tests.support import installed
from tests.support.server import BIN, FORKED, ROOT, Server


def platform():
    """The CPU platform alone, under another name, so that vLLM runs here without the gateway."""
    if installed.PLUGIN in os.environ["VLLM_PLUGINS"].split(","):
        return None  # The scripted worker has its own.
    return "turnstile_cpu.platform.TorchCpuPlatform"


def stock(folder):
    """The keywords with which a `Server` is stock vLLM. They rely on a file that this writes to `folder`."""
    metadata = folder / "bare_cpu-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: bare-cpu\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nbare_cpu = {__name__}:platform\n")
    return {"command": (BIN / "vllm", "serve"), "VLLM_PLUGINS": "bare_cpu", "PYTHONPATH": f"{ROOT}:{folder}"}


@contextmanager
def side_by_side(folders, *flags, **keywords):
    """Turnstile and stock vLLM, with the same flags. `folders` is pytest's `tmp_path_factory`."""
    bare = folders.mktemp("stock")
    with ExitStack() as running:
        servers = []
        for folder, way in ((folders.mktemp("ours"), {}), (bare, stock(bare))):
            servers.append(Server(folder, *flags, **FORKED, **keywords, **way))
            running.callback(servers[-1].kill)
        yield servers[0].ready(), servers[1].ready("/health")
