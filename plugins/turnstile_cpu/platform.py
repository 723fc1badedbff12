"""The platform: vLLM's CPU platform with PyTorch in place of its native kernels, and defaults to suit."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, cast

import torch
from vllm import envs
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.mem_constants import GiB_bytes

from turnstile_cpu import kernels
from turnstile_cpu.limits import check_config, refuse

# vLLM imports this module while it resolves `current_platform`, and most of vLLM cannot be imported until
# that is done. So these imports are for types only, and the methods import what they need.
if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


class TorchCpuPlatform(CpuPlatform):
    bans_repeated_ngrams = True
    """Tells the gateway that the worker honours `extra_args["no_repeat_ngram_size"]`."""

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # vLLM resolves `--dtype auto` against this list and lets an explicit dtype through.
        # Most CPUs only emulate 16-bit arithmetic.
        return [torch.float32]

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True  # The other CPU runner needs triton-cpu.

    @classmethod
    def import_kernels(cls) -> None:
        kernels.install()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        if compilation.mode is None:
            compilation.mode = CompilationMode.NONE
        if not {"all", "none"} & set(compilation.custom_ops):
            compilation.custom_ops.append("none")

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        # CpuPlatform's version is skipped: it demands triton-cpu, and spends a process on binding threads.
        from vllm.config import CompilationMode

        check_config(vllm_config)

        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "turnstile_cpu.worker.Worker"
        if not vllm_config.cache_config.user_specified_block_size:
            # Only whole blocks are reused, so with larger ones a short chat never hits the prefix cache.
            vllm_config.cache_config.block_size = 16
        if vllm_config.model_config is not None:
            vllm_config.cache_config.kv_cache_memory_bytes = _kv_cache_bytes(vllm_config)

        # The CPU runner is synchronous, and vLLM's own compiler is built around CUDA graphs.
        vllm_config.scheduler_config.async_scheduling = False
        compilation = vllm_config.compilation_config
        compilation.cudagraph_capture_sizes = []
        if compilation.mode == CompilationMode.VLLM_COMPILE:
            compilation.mode = CompilationMode.DYNAMO_TRACE_ONCE
            compilation.ir_enable_torch_wrap = False
        elif compilation.mode == CompilationMode.NONE:
            vllm_config.kernel_config.enable_jit_warmup = False

        # An engine forked from a process that has used OpenMP hangs in its first matrix product.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Keep the configured size: our attention takes any."""

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        layer = attn_selector_config
        refuse(
            {
                "--attention-backend": selected_backend is not None,
                "multi-head latent attention (MLA)": layer.use_mla,
                "sparse attention": layer.use_sparse,
                "sliding-window attention": layer.use_rswa,
                "non-causal attention": layer.use_non_causal or layer.use_mm_prefix,
                "batch invariance": layer.use_batch_invariant,
            }
        )
        return "turnstile_cpu.attention.Backend"

    @classmethod
    def validate_request(cls, processed_inputs: EngineInput, params: SamplingParams | PoolingParams) -> None:
        from vllm.sampling_params import SamplingParams

        from turnstile_cpu.ngrams import ngram_size

        # Any client can set this through `vllm_xargs`, and an error in the worker would end the engine.
        if isinstance(params, SamplingParams):
            ngram_size(params)


def _kv_cache_bytes(config: VllmConfig) -> int | None:
    """The size that the user asked for, or else one full context and at least 1 GiB.

    vLLM's own default would take most of the RAM.
    """
    cache, model = config.cache_config, config.model_config
    if cache.kv_cache_memory_bytes is not None:
        return cache.kv_cache_memory_bytes
    if envs.VLLM_CPU_KVCACHE_SPACE:
        return envs.VLLM_CPU_KVCACHE_SPACE * GiB_bytes
    if cache.gpu_memory_utilization is not None:
        return None  # The worker measures what that fraction leaves.
    heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
    token_bytes = 2 * heads * model.get_head_size() * cast(torch.dtype, model.dtype).itemsize
    # Add two blocks: vLLM's null block, and the context's last block, which may be partly filled.
    return max(GiB_bytes, (model.max_model_len + 2 * cache.block_size) * token_bytes)
