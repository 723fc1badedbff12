"""Hooks into vLLM's own commands, which make each of them the same server as `turnstile serve`.

Those are `vllm serve`, `python -m vllm.entrypoints.openai.api_server`, and any program that takes their
flags.
"""

import asyncio
import math
import os
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.utils import APIServerProcessManager

from turnstile import settings
from turnstile.errors import StartError
from turnstile.sessions.room import try_store
from turnstile.templates import SHIPPED
from turnstile_vllm import stopping_the_start

ENGINE_DIED = signal.SIGUSR1

SHUTDOWN_MARGIN = 5
"""Seconds of vLLM's --shutdown-timeout left, after the drain, to cut replies and exit."""

_SERVER_FLAGS = {"api_server_count", "grpc", "sse_keep_alive_interval"}
"""A program's own parser may have one of these, but only vLLM's has them all."""

_KEEP_ALIVE = 10
_UNSENT_BYTES = 16384
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
"""Linux's number, for a Python that was built against old headers, as conda's is."""


class Command:
    def parse(
        self,
        parse: Callable[..., Namespace],
        parser: FlexibleArgumentParser,
        args: list[str] | None = None,
        namespace: Namespace | None = None,
    ) -> Namespace:
        words = sys.argv[1:] if args is None else list(args)
        flags = parse(parser, args, namespace)
        given = vars(flags)
        is_for_a_server = given.keys() >= _SERVER_FLAGS and given.get("subparser", "serve") == "serve"
        # vLLM also parses no words at all, to log which flags differ from its defaults.
        if is_for_a_server and (args != [] or namespace is not None):
            with stopping_the_start():
                _settle(flags, _named(words, parser))
        return flags

    def listen(self, create: Callable[..., socket.socket], *args: Any, **kwargs: Any) -> socket.socket:
        """Connections inherit this option. Without it the kernel buffers megabytes for a stalled reader."""
        listener = create(*args, **kwargs)
        with suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        return listener

    def supervise(
        self, wait: Callable[..., None], api_server_manager: APIServerProcessManager, **others: Any
    ) -> None:
        try:
            wait(api_server_manager, **others)
        except Exception:
            # Next they get a SIGTERM, and would otherwise drain, waiting for tokens that never come.
            for process in api_server_manager.processes:
                if process.pid and process.is_alive():
                    os.kill(process.pid, ENGINE_DIED)
            raise


def _settle(flags: Namespace, named: Collection[str]) -> None:
    """Refuse what cannot work before the model loads, and give two flags our defaults."""
    if flags.grpc:
        raise StartError("--grpc starts a server that loads no plugins, so it cannot be used.")
    loaded = settings.load()
    if not (flags.headless or loaded.store == "none" or loaded.store.startswith("sqlite:")):
        # In a thread, because a program that embeds vLLM may have an event loop running in this one.
        with ThreadPoolExecutor() as thread:
            thread.submit(asyncio.run, try_store(loaded.store)).result()
    if flags.chat_template in SHIPPED and not Path(flags.chat_template).is_file():
        flags.chat_template = str(SHIPPED[flags.chat_template])
    # vLLM's default for both is 0, which a user may also have asked for.
    flags.shutdown_timeout_is_ours = not (flags.shutdown_timeout or "--shutdown-timeout" in named)
    if flags.shutdown_timeout_is_ours:
        # With 0, a parent would kill its API processes in the middle of their drain.
        flags.shutdown_timeout = math.ceil(loaded.drain_time + loaded.commit_time) + SHUTDOWN_MARGIN
    if not (flags.sse_keep_alive_interval or "--sse-keep-alive-interval" in named):
        flags.sse_keep_alive_interval = _KEEP_ALIVE


def _named(words: list[str], parser: FlexibleArgumentParser) -> set[str]:
    """The flags that stand on the command line or in its --config file."""
    words = [part for word in words for part in word.split("=", 1)]
    if "--config" in words:
        words += parser.load_config_file(words[words.index("--config") + 1])
    return {word.replace("_", "-") for word in words}
