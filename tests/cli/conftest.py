import io
import os
import socket
import sys
from dataclasses import dataclass

import pytest

from turnstile.cli import main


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
def deaf_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
