"""The routes that intake leaves alone: no limit of ours applies to them, and a drain does not close them."""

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
"""A trainer names every tensor of a model in one body, and must be able to finish an update and resume the
requests that a drain is waiting for. vLLM has each of these only if its operator has turned it on."""


def is_exempt(path: str) -> bool:
    # Audio arrives as an upload, for which vLLM has a limit of its own.
    return path in _ADMIN_ROUTES or path.startswith("/v1/audio/")
