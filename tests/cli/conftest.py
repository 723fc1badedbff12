import io
import os
import socket
import sys
from dataclasses import dataclass

import pytest

from tests.cli.checking import Checked
from tests.support.server import KEY
from turnstile.cli import main
from turnstile.cli.check import run as check_run


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def complaint(self):
        """What a failed command said, which has to be a single line."""
        assert self.status != 0
        (line,) = self.err.splitlines()
        assert line.startswith("turnstile: ")
        return line


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Keeps the chat's history file out of the real home."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture
def turnstile(monkeypatch, capsys):
    """Runs the command in this process, which spares each test the import of transformers."""
    for name in os.environ:
        if name.startswith(("TURNSTILE_", "VLLM_")) or name == "FORCE_COLOR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["turnstile", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as exit_:
            main()
        (out, err), code = capsys.readouterr(), exit_.value.code
        return Ran(1, out, f"{err}{code}\n") if isinstance(code, str) else Ran(code or 0, out, err)

    return run


@pytest.fixture
def check(turnstile, monkeypatch):
    """Runs the checks that are named, or all. The time is generous, because the tests share their CPU."""
    checks = check_run._CHECKS

    def checked(url, *names, timeout=600, words=()):
        monkeypatch.setattr(check_run, "_CHECKS", {name: checks[name] for name in names or checks})
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        ran = turnstile("check", url, "--json", "--timeout", timeout, *words)
        assert ran.out, ran.err
        assert KEY not in ran.out + ran.err
        return Checked(ran.status, ran.out)

    return checked


@pytest.fixture
def deaf_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
