"""Hooks into the `vllm serve` command itself, which make it the same server as `turnstile serve`."""

import asyncio
import math
import os
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from turnstile.errors import StartError
from turnstile_vllm import stopping_the_start

ENGINE_DIED = signal.SIGUSR1

SHUTDOWN_MARGIN = 5
"""Seconds of vLLM's --shutdown-timeout left, after the drain, to cut replies and exit."""

_KEEP_ALIVE = 10
_UNSENT_BYTES = 16384


class Command:
    def validate(self, validate: Callable[[Any, Namespace], None], command: Any, args: Namespace) -> None:
        with stopping_the_start():
            from turnstile import settings
            from turnstile.sessions.room import try_store
            from turnstile.templates import SHIPPED

            if args.grpc:
                raise StartError("--grpc starts a server that loads no plugins, so it cannot be used.")
            loaded = settings.load()
            if not (args.headless or loaded.store == "none" or loaded.store.startswith("sqlite:")):
                asyncio.run(try_store(loaded.store))  # Now, or a wrong password waits for the model to load.
        if args.chat_template in SHIPPED and not Path(args.chat_template).is_file():
            args.chat_template = str(SHIPPED[args.chat_template])
        args.shutdown_timeout_is_ours = not _given("--shutdown-timeout", args)
        if args.shutdown_timeout_is_ours:
            # With vLLM's default of 0, a parent would kill its API processes in the middle of their drain.
            args.shutdown_timeout = math.ceil(loaded.drain_time + loaded.commit_time) + SHUTDOWN_MARGIN
        if not _given("--sse-keep-alive-interval", args):
            args.sse_keep_alive_interval = _KEEP_ALIVE
        validate(command, args)

    def listen(self, create: Callable[..., socket.socket], *args: Any, **kwargs: Any) -> socket.socket:
        """Connections inherit this option. Without it the kernel buffers megabytes for a stalled reader."""
        listener = create(*args, **kwargs)
        with suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        return listener

    def supervise(self, wait: Callable[..., None], api_server_manager: Any, **others: Any) -> None:
        try:
            wait(api_server_manager, **others)
        except Exception:
            # Next they get a SIGTERM, and would otherwise drain, waiting for tokens that never come.
            for process in api_server_manager.processes:
                if process.is_alive():
                    os.kill(process.pid, ENGINE_DIED)
            raise


def _given(flag: str, args: Namespace) -> bool:
    """Whether the user set a flag whose default is 0, even if to 0, on the command line or in --config."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    words = [part for word in sys.argv for part in word.split("=", 1)]
    if "--config" in words:
        words += FlexibleArgumentParser().load_config_file(words[words.index("--config") + 1])
    return bool(getattr(args, flag[2:].replace("-", "_"))) or flag in (
        word.replace("_", "-") for word in words
    )
