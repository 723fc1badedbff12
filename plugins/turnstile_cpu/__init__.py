"""A vLLM platform plugin that lets the PyPI (CUDA) wheel serve small models on a CPU."""


def register() -> str | None:
    """Offer our platform to vLLM, but only if the user asked for the plugin and vLLM has no other."""
    from turnstile_cpu.detect import is_needed, obstacle

    return "turnstile_cpu.platform.TorchCpuPlatform" if is_needed() and not obstacle() else None
