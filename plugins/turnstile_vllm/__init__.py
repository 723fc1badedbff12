"""The vLLM endpoint plugin: the only code that knows vLLM's server internals.

If importing or constructing a plugin fails, vLLM logs the error and starts without the plugin. If calling it
fails, the start fails. We never want a server to start without us, so this module imports nothing that could
fail, and each function imports what it needs when it is called.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


class Plugin:
    name = "turnstile"
    required_tasks = None  # If this named any task, vLLM would skip the plugin on servers for other tasks.

    def attach_router(self, app: Any) -> None:
        with stopping_the_start():
            _check_vllm()
            from turnstile.api.install import install
            from turnstile_vllm import counting
            from turnstile_vllm.speedups import speed_up_routes

            app.include_router(counting.router)
            speed_up_routes(app)
            install(app)

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        with stopping_the_start():
            from turnstile_vllm.assembly import assemble

            state.turnstile = await assemble(engine_client, state, args)


def preflight() -> None:
    """The general plugin. vLLM calls it in every process, and in a server before the flags are parsed."""
    if Plugin.name in os.environ.get("VLLM_PLUGINS", "").split(","):
        with stopping_the_start():
            from turnstile.launch import check_environment

            check_environment()
            # Only a server has imported this module. A worker or vLLM's offline API has not.
            if "vllm.entrypoints.common.cli_args" in sys.modules:
                _check_platform()
                _check_vllm()
                from turnstile_vllm import hooks, speedups
                from turnstile_vllm.command import Command

                hooks.install(Command())
                speedups.prepare()


@cache
def _check_vllm() -> None:
    """Run the start-up check. Each step imports only what the previous step has found to exist."""
    from turnstile.launch import check_environment

    check_environment()
    from turnstile_vllm import compatibility, names

    compatibility.require(compatibility.faults(names.SERVER))
    from turnstile_vllm import hooks

    hooks.check()


def _check_platform() -> None:
    """Stop the start if vLLM has no platform, and say why the CPU plugin is off.

    vLLM would fail too, but with a traceback that does not give that reason.
    """
    from vllm.platforms import current_platform

    from turnstile.errors import StartError
    from turnstile_cpu.detect import obstacle

    if current_platform.is_unspecified() and (reason := obstacle()):
        raise StartError(f"vLLM has found no accelerator, and {reason}.")


@contextmanager
def stopping_the_start() -> Iterator[None]:
    """Turn an error at start into an exit with one sentence, in place of a traceback."""
    from turnstile.errors import StartError

    try:
        yield
    except StartError as error:
        raise SystemExit(f"turnstile: {error}") from None
    except ImportError as error:
        raise SystemExit(f"turnstile: The gateway cannot be loaded: {error}.") from None
