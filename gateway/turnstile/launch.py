"""What must hold before vLLM is started at all."""

import os
from importlib.metadata import PackageNotFoundError, entry_points, version

from turnstile.errors import StartError

PLUGIN = "turnstile"
VLLM_SERIES = "0.35"


def check_environment() -> None:
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        raise StartError(f"vLLM is not installed; Turnstile needs version {VLLM_SERIES}.") from None
    if not installed.startswith(f"{VLLM_SERIES}."):
        raise StartError(f"vLLM {installed} is not supported; Turnstile needs version {VLLM_SERIES}.")
    if PLUGIN not in entry_points(group="vllm.endpoint_plugins").names:
        raise StartError(
            "Turnstile's plugin is not registered with vLLM; install the vllm-turnstile package."
        )
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip("0 "):
        raise StartError("vLLM's Rust frontend loads no plugins, so unset VLLM_USE_RUST_FRONTEND.")
