"""Real programs on loopback, started and ended by the tests."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(check, seconds=30, every=0.02):
    """The first true value that `check` gives. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(every)
    return value


def program(*names):
    """The path of the first of these that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    return lacking(" or ".join(names))


def lacking(name):
    """Skips the test for want of this, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, command, log, environment=None):
        self._log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def kill(self):
        """`kill -9`, for it and all that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()


class Valkey(Process):
    def __init__(self, folder, port=None):
        self.port = port or free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        flags = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--appendonly", "yes"]
        super().__init__([program("valkey-server", "redis-server"), *flags], folder / "valkey.log")
        eventually(lambda: listening(self.port))
