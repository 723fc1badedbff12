"""The two flags of vLLM's that get another default, and how --shutdown-timeout bounds the drain."""

import pytest
from vllm.utils.argparse_utils import FlexibleArgumentParser

from turnstile.settings import Settings
from turnstile_vllm.command import Command
from turnstile_vllm.lifecycle import drain_time


def parsed(*words):
    """By a parser with the flags that Turnstile reads. vLLM's whole parser needs a platform."""
    parser = FlexibleArgumentParser()
    for switch in ("--grpc", "--headless"):
        parser.add_argument(switch, action="store_true")
    for number in ("--api-server-count", "--shutdown-timeout", "--sse-keep-alive-interval"):
        parser.add_argument(number, type=int, default=0)
    parser.add_argument("--chat-template")
    return Command().parse(FlexibleArgumentParser.parse_args, parser, ["--chat-template", "chatml", *words])


@pytest.mark.parametrize(
    ("words", "variables", "timeout", "keep_alive"),
    [
        ([], {}, 65, 10),
        ([], {"TURNSTILE_DRAIN_TIME": "2m", "TURNSTILE_COMMIT_TIME": "500ms"}, 126, 10),
        (["--shutdown-timeout", "7", "--sse-keep-alive-interval", "3"], {}, 7, 3),
        (["--shutdown_timeout=0"], {}, 0, 10),
        (["--sse-keep-alive-interval", "0"], {}, 65, 0),
    ],
)
def test_a_flag_gets_our_default_unless_it_is_given_even_as_0(
    monkeypatch, words, variables, timeout, keep_alive
):
    for name, value in {"TURNSTILE_STORE": "none", **variables}.items():
        monkeypatch.setenv(name, value)
    flags = parsed(*words)
    assert (flags.shutdown_timeout, flags.sse_keep_alive_interval) == (timeout, keep_alive)


@pytest.mark.parametrize(
    ("timeout", "settings", "drain"),
    [(20, {}, 15), (6, {}, 3), (100, {}, 95), (100, {"drain_time": 30}, 30), (20, {"drain_time": 30}, 15)],
)
def test_the_drain_ends_before_a_shutdown_timeout_that_was_given(timeout, settings, drain):
    assert drain_time(Settings(**settings), timeout) == drain
