"""`turnstile serve`: replace this process by `vllm serve`, with the plugin on."""

import os
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points

import typer

from turnstile.launch import PLUGIN, check_environment


def serve(context: typer.Context) -> None:
    """Serve a model with vLLM, with Turnstile switched on.

    Run it as turnstile serve MODEL, followed by any flags of vllm serve; --help=all lists those.
    Turnstile's own settings come from TURNSTILE_* variables, or from a YAML file named by TURNSTILE_CONFIG.
    """
    from turnstile import settings

    # The plugin checks these too, but only after vLLM's imports, which take many seconds.
    check_environment()
    settings.load()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *context.args]
    os.execve(sys.executable, command, {**os.environ, "VLLM_PLUGINS": plugins(os.environ)})


def plugins(environment: Mapping[str, str]) -> str:
    """The value for VLLM_PLUGINS.

    Setting that variable switches off every plugin that it does not name. So besides Turnstile, the value
    names the plugins that would have loaded without us.
    """
    if "VLLM_PLUGINS" in environment:
        names = environment["VLLM_PLUGINS"].split(",")
    else:
        installed = entry_points()
        groups = [
            group
            for group in installed.groups
            if group.startswith("vllm.") and group != "vllm.endpoint_plugins"
        ]
        names = [entry.name for group in sorted(groups) for entry in installed.select(group=group)]
    return ",".join(dict.fromkeys(filter(None, [*names, PLUGIN])))
