"""The defaults and bounds of the options of the commands that call a server."""

import re

import pytest


@pytest.mark.parametrize(
    ("command", "default"),
    [("check", "http://127.0.0.1:8000"), ("audit", "http://127.0.0.1:8000"), ("check", "60")],
)
def test_help_gives_the_default(turnstile, command, default):
    assert re.search(rf"\[default: {default}\b", " ".join(turnstile(command, "--help").out.split()))


@pytest.mark.parametrize(("conversations", "status"), [(7, 2), (8, 1), (24, 1), (25, 2)])
def test_audit_takes_8_to_24_conversations(turnstile, deaf_url, conversations, status):
    """The status is 2 for wrong usage, and 1 once the command has got as far as a server that is down."""
    assert turnstile("audit", deaf_url, "--conversations", conversations).status == status
