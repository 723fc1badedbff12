"""What all the commands share: help, and one sentence for a mistake."""

import os
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.support.server import BIN, KEY

REMOTE = pytest.mark.parametrize("command", ["audit", "chat"])


@pytest.mark.parametrize(
    "words", [[], ["serve"], ["inspect"], ["audit"], ["chat"], ["store"], ["store", "copy"]], ids=str
)
def test_help_imports_nothing_heavy(words):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    ran = subprocess.run(
        [BIN / "turnstile", *words, "--help"], env=environment, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert (ran.returncode, ran.stdout.split()[:2]) == (0, ["Usage:", "turnstile"])
    assert "typer" in imported
    assert not imported & {"vllm", "torch", "transformers", "fastapi", "httpx"}


def test_no_command_lists_the_commands(turnstile):
    assert {"serve", "inspect", "audit", "chat", "store"} <= set(turnstile().out.split())


@pytest.mark.parametrize(
    "words", [["--help=all"], ["org/model", "--port", "1", "--help=port"], ["m", "-tp=2"]]
)
def test_serve_passes_vllms_flags_on_and_its_help_too(turnstile, monkeypatch, words):
    commands = []
    monkeypatch.setattr(os, "execve", lambda program, command, environment: commands.append(command))
    turnstile("serve", *words)
    assert commands[0][3:] == ["serve", *words]


@pytest.mark.parametrize(
    ("words", "named"),
    [(["inspekt"], "inspekt"), (["inspect"], "MODEL"), (["inspect", "m", "--strikt"], "--strict")],
)
def test_wrong_usage_gets_one_sentence(turnstile, words, named):
    ran = turnstile(*words)
    assert named in ran.complaint
    assert ran.status == 2


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["audit", "--conversations", "2"], "--conversations"),
        (["audit", "--api-key", "ключ"], "API key"),
        (["chat", "--tokens", "all"], "--tokens"),
        (["chat", "--tokens", "sampled", "--stop-words", "drop"], "cannot go with"),
        (["chat", "--system", "Be brief.", "--conversation", "conv_1"], "cannot go with"),
    ],
)
def test_a_wrong_option_is_named_before_any_server_is_called(turnstile, deaf_url, words, named):
    assert named in turnstile(*words, deaf_url).complaint


@REMOTE
@pytest.mark.parametrize("url", ["", "http://", "ftp://127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999"])
def test_what_is_no_url_is_refused(turnstile, command, url):
    assert "is not a server's URL" in turnstile(command, url).complaint


@REMOTE
def test_a_server_that_is_down_is_named(turnstile, deaf_url, command):
    assert f"No server answers at {deaf_url}" in turnstile(command, deaf_url).complaint


@REMOTE
@pytest.mark.parametrize(
    ("status", "named"), [(404, "does not run Turnstile"), (200, "not answer as vLLM"), (502, "Bad Gateway")]
)
def test_another_kind_of_server_is_told_apart(turnstile, command, status, named):
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(b"<html></html>")

    with HTTPServer(("127.0.0.1", 0), Page) as other:
        Thread(target=other.handle_request, daemon=True).start()
        assert named in turnstile(command, f"127.0.0.1:{other.server_port}").complaint


@REMOTE
@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([], "--api-key"),
        (["--api-key", "wrong"], "--api-key"),
        (["--api-key", KEY, "--model", "x"], "only model"),
    ],
)
def test_a_wrong_key_or_model_is_named(turnstile, server, command, words, named):
    assert named in turnstile(command, server.url, *words).complaint


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "http://127.0.0.1:{}/", "http://127.0.0.1:{}/v1/"])
def test_a_url_works_as_people_write_it_with_the_key_in_a_variable(turnstile, server, monkeypatch, form):
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")
    assert turnstile("chat", form.format(server.port)).status == 0
