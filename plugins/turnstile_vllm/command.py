"""The hooks that make vLLM's own commands start the same server as `turnstile serve`.

Those commands are `vllm serve`, `python -m vllm.entrypoints.openai.api_server`, and any program that takes
their flags.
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
"""The seconds of vLLM's --shutdown-timeout that are kept for cutting replies and exiting after the drain."""

_SERVER_FLAGS = {"api_server_count", "grpc", "sse_keep_alive_interval"}
"""These identify vLLM's parser for a server. Another program's may have one of them, but not all."""

_KEEP_ALIVE = 10
_UNSENT_BYTES = 16384
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
"""25 is its value on Linux. A Python built against old headers, such as conda's, lacks the constant."""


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
        # vLLM also parses an empty command line, only to log which flags differ from its defaults.
        if is_for_a_server and (args != [] or namespace is not None):
            with stopping_the_start():
                _settle(flags, _named(words, parser))
        return flags

    def listen(self, create: Callable[..., socket.socket], *args: Any, **kwargs: Any) -> socket.socket:
        """Limit the unsent bytes of the listening socket, from which every connection inherits the limit.

        Otherwise the kernel buffers megabytes for a client that has stopped reading.
        """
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
            # vLLM sends the API processes SIGTERM next. Unless they know that the engine has died, they
            # drain, and wait for tokens that never come.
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
        # Use another thread, because a program that embeds vLLM may be running an event loop in this one.
        with ThreadPoolExecutor() as thread:
            thread.submit(asyncio.run, try_store(loaded.store)).result()
    if flags.chat_template in SHIPPED and not Path(flags.chat_template).is_file():
        flags.chat_template = str(SHIPPED[flags.chat_template])
    # vLLM's default for both flags is 0. A user may also have asked for 0, so see whether they were named.
    flags.shutdown_timeout_is_ours = not (flags.shutdown_timeout or "--shutdown-timeout" in named)
    if flags.shutdown_timeout_is_ours:
        # With 0, the parent process would kill its API processes in the middle of their drain.
        flags.shutdown_timeout = math.ceil(loaded.drain_time + loaded.commit_time) + SHUTDOWN_MARGIN
    if not (flags.sse_keep_alive_interval or "--sse-keep-alive-interval" in named):
        flags.sse_keep_alive_interval = _KEEP_ALIVE


def _named(words: list[str], parser: FlexibleArgumentParser) -> set[str]:
    """The flags that are named on the command line or in its --config file."""
    words = [part for word in words for part in word.split("=", 1)]
    if "--config" in words:
        words += parser.load_config_file(words[words.index("--config") + 1])
    return {word.replace("_", "-") for word in words}
