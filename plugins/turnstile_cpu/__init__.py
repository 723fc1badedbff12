"""A vLLM platform plugin that lets the PyPI (CUDA) wheel serve small models on a CPU."""


def register() -> str | None:
    """Name our platform to vLLM, but only where it was asked for and has no other."""
    from turnstile_cpu.detect import is_needed, obstacle

    return "turnstile_cpu.platform.TorchCpuPlatform" if is_needed() and not obstacle() else None
