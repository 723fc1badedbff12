"""How long a cancel takes to end a stream on another server: `python -m benchmarks.cancel`."""

import random
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.table import cell
from tests.support.live import Running
from tests.support.processes import Valkey
from tests.support.server import Server


def crossing(here, there):
    running = Running(here, stream=True)
    running.entry()
    time.sleep(random.random() / 10)  # To land anywhere between two polls.
    sent = time.perf_counter()
    running.cancel(there)
    return 1000 * (time.perf_counter() - sent)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary, Valkey(Path(temporary)) as valkey, ExitStack() as servers:
        pair = [
            servers.push(
                Server(
                    Path(servers.enter_context(TemporaryDirectory())),
                    cpu_plugin=True,
                    TURNSTILE_STORE=valkey.url,
                )
            )
            for _ in range(2)
        ]
        here, there = (server.ready() for server in pair)
        print(f"{cell([crossing(here, there) for _ in range(40)])} ms")
