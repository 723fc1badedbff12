"""The vLLM endpoint plugin: the only code that knows vLLM's server internals.

vLLM logs and then ignores an error in importing or constructing a plugin, but not one in calling
it. So this module imports nothing that could fail, and leaves all of that to the calls.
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
    required_tasks = None  # With any named, vLLM would start some servers without us.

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
    """A general plugin: vLLM calls it in every process, and in a server before it parses its flags."""
    if Plugin.name in os.environ.get("VLLM_PLUGINS", "").split(","):
        with stopping_the_start():
            from turnstile.launch import check_environment

            check_environment()
            if "vllm.entrypoints.common.cli_args" in sys.modules:  # Not a worker, or vLLM's offline API.
                _check_platform()
                _check_vllm()
                from turnstile_vllm import hooks, speedups
                from turnstile_vllm.command import Command

                hooks.install(Command())
                speedups.prepare()


@cache
def _check_vllm() -> None:
    """Each step imports only what the one before has found to be there."""
    from turnstile.launch import check_environment

    check_environment()
    from turnstile_vllm import compatibility, names

    compatibility.require(compatibility.faults(names.SERVER))
    from turnstile_vllm import hooks

    hooks.check()


def _check_platform() -> None:
    """vLLM does not start without one either, but it ends in a traceback that knows nothing of our reason."""
    from vllm.platforms import current_platform

    from turnstile.errors import StartError
    from turnstile_cpu.detect import obstacle

    if current_platform.is_unspecified() and (reason := obstacle()):
        raise StartError(f"vLLM has found no accelerator, and {reason}.")


@contextmanager
def stopping_the_start() -> Iterator[None]:
    """End the process with one sentence, and not a traceback."""
    from turnstile.errors import StartError

    try:
        yield
    except StartError as error:
        raise SystemExit(f"turnstile: {error}") from None
    except ImportError as error:
        raise SystemExit(f"turnstile: The gateway cannot be loaded: {error}.") from None
