"""What the plugin cannot compute. It refuses these, because ignoring one would give a wrong answer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class UnsupportedError(NotImplementedError):
    @classmethod
    def of(cls, feature: str) -> UnsupportedError:
        return cls(f"Turnstile's CPU plugin does not support {feature}: use a GPU or vLLM's own CPU build.")


def refuse(features: Mapping[str, object]) -> None:
    """Raise for the first feature whose value is true."""
    for feature, in_use in features.items():
        if in_use:
            raise UnsupportedError.of(feature)


def check_config(config: VllmConfig) -> None:
    """Refuse what can be seen in the flags and the model's config, before any weights are fetched."""
    refuse(
        {
            "tensor or pipeline parallelism": config.parallel_config.world_size > 1,
            "a KV cache dtype other than auto": config.cache_config.cache_dtype != "auto",
            "custom ops": any(op == "all" or op[0] == "+" for op in config.compilation_config.custom_ops),
        }
    )
    if (model := config.model_config) is None:
        return
    refuse(
        {
            "quantised weights": model.quantization,
            "multi-head latent attention (MLA)": model.use_mla,
            "Mamba or other state-space layers": model.is_attention_free or model.is_hybrid,
            "mixture-of-experts layers": model.is_moe,
            "encoder-decoder models": model.is_encoder_decoder,
            "multimodal rotary embeddings (M-RoPE)": model.uses_mrope,
        }
    )


@contextmanager
def refusing_missing_kernels() -> Iterator[None]:
    """Turn a model's use of a missing native kernel into a clear error. No config lists those it will use."""
    try:
        yield
    except AttributeError as error:
        # Torch's message is the only place that holds the kernel's name.
        missing = f"'{type(torch.ops._C).__name__}' '_C' object has no attribute "
        if not str(error).startswith(missing):
            raise
        raise UnsupportedError.of(f"the native kernel {str(error).removeprefix(missing)}") from error
