"""The vLLM endpoint plugin: the only code that knows vLLM's server internals.

vLLM logs and then ignores an error in importing or constructing a plugin, but not one in calling
it. So this module imports nothing that could fail, and leaves all of that to the calls.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Plugin:
    name = "turnstile"
    required_tasks = None  # With any named, vLLM would start some servers without us.

    def attach_router(self, app: Any) -> None:
        with stopping_the_start():
            from turnstile.launch import check_environment

            check_environment()  # First, because the wrong vLLM may lack what the rest imports.
            from turnstile.api.install import install
            from turnstile_vllm import counting, hooks
            from turnstile_vllm.validation import quicken_validation

            hooks.check()
            app.include_router(counting.router)
            quicken_validation(app)
            install(app)

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        with stopping_the_start():
            from turnstile_vllm.assembly import assemble

            state.turnstile = await assemble(engine_client, state, args)


def preflight() -> None:
    """A general plugin: vLLM calls it in every process, and in `vllm serve` before it parses its flags."""
    if Plugin.name in os.environ.get("VLLM_PLUGINS", "").split(","):
        with stopping_the_start():
            from turnstile.launch import check_environment

            check_environment()
            if "vllm.entrypoints.cli.serve" in sys.modules:  # Not an engine, a worker, or vLLM as a library.
                from turnstile_vllm import hooks
                from turnstile_vllm.command import Command

                hooks.check()
                hooks.install(Command())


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
