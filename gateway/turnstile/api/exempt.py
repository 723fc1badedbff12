"""The routes that `Intake` ignores. Turnstile's limits do not apply to them, and they work during a drain."""

_ADMIN_ROUTES = frozenset(
    {
        # Pausing
        "/pause",
        "/resume",
        "/sleep",
        "/wake_up",
        "/release_kv_cache_memory",
        "/abort_requests",
        "/checkpoint/prepare",
        "/checkpoint/restore",
        "/fault_tolerance/apply",
        "/v1/fault_tolerance/apply",
        # Updating weights
        "/init_weight_transfer_engine",
        "/shutdown_weight_transfer_engine",
        "/start_weight_update",
        "/start_draft_weight_update",
        "/update_weights",
        "/finish_weight_update",
        "/update_weight_version",
        "/weight_checker",
        "/collective_rpc",
        "/reset_prefix_cache",
        "/reset_mm_cache",
        "/reset_encoder_cache",
        # Profiling
        "/start_profile",
        "/stop_profile",
    }
)
"""Admin calls. A trainer names every tensor of a model in one body, which could pass our limits. During a
drain, it must still be able to finish its update and resume the requests that the drain is waiting for. vLLM
serves each of these routes only if the operator has turned it on."""


def is_exempt(path: str) -> bool:
    # Audio arrives as an upload, for which vLLM has a limit of its own.
    return path in _ADMIN_ROUTES or path.startswith("/v1/audio/")
