"""`turnstile serve`: become `vllm serve`, with the plugin on."""

import os
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points

import typer

from turnstile.launch import PLUGIN, check_environment


def serve(context: typer.Context) -> None:
    """Serve a model: turnstile serve MODEL, then any flag of vllm serve.

    Settings come from TURNSTILE_* variables, or from a YAML file named by TURNSTILE_CONFIG.
    For vLLM's flags, run turnstile serve --help=all.
    """
    from turnstile import settings

    # The plugin checks these too, but only after vLLM's imports, which take many seconds.
    check_environment()
    settings.load()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *context.args]
    os.execve(sys.executable, command, {**os.environ, "VLLM_PLUGINS": plugins(os.environ)})


def plugins(environment: Mapping[str, str]) -> str:
    """Setting VLLM_PLUGINS switches off every plugin not named, so name those that would have loaded."""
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
