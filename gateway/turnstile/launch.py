"""The checks of the installation and the environment that run before vLLM is started."""

import os
from importlib.metadata import PackageNotFoundError, entry_points, version

from packaging.version import Version

from turnstile.errors import StartError

PLUGIN = "turnstile"
VLLM_SERIES = "0.35"
"""The newest series of vLLM that is supported."""
_OLDEST_SERIES = "0.33"
_SUPPORTED = f"{_OLDEST_SERIES} to {VLLM_SERIES}"


def check_environment() -> None:
    _check_version()
    if PLUGIN not in entry_points(group="vllm.endpoint_plugins").names:
        raise StartError(
            "Turnstile's plugin is not registered with vLLM; install the vllm-turnstile package."
        )
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip("0 "):
        raise StartError("vLLM's Rust frontend loads no plugins, so unset VLLM_USE_RUST_FRONTEND.")


def vllm_series() -> tuple[int, int]:
    """The installed vLLM's major and minor version. A development build counts as the coming release."""
    try:
        return _series(version("vllm"))
    except PackageNotFoundError:
        raise StartError(f"vLLM is not installed; Turnstile needs version {_SUPPORTED}.") from None


def vllm_is_untested() -> bool:
    return vllm_series() > _series(VLLM_SERIES)


def _check_version() -> None:
    from turnstile import settings

    is_too_old = vllm_series() < _series(_OLDEST_SERIES)
    unsupported = f"vLLM {version('vllm')} is not supported; Turnstile needs version {_SUPPORTED}"
    if is_too_old:
        raise StartError(f"{unsupported}.")
    if vllm_is_untested() and not settings.load().allow_untested_vllm:
        raise StartError(f"{unsupported}, unless TURNSTILE_ALLOW_UNTESTED_VLLM is true.")


def _series(release: str) -> tuple[int, int]:
    parsed = Version(release)
    return parsed.major, parsed.minor
