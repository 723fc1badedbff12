"""The scripted worker's platform. It has no kernels, and leaves scheduling as vLLM sets it up for a GPU."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform

# Without Triton, vLLM 0.33 would schedule for its older model runner, which later releases have dropped.
os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")


class ScriptedPlatform(CpuPlatform):
    @property
    def supported_dtypes(self):
        return [torch.float32]

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False  # vLLM would refuse speculative decoding.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        from vllm.config import CompilationMode  # That module needs the platform in order to be imported.

        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """In place of the CPU's, which demands triton-cpu and turns async scheduling off."""
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 16  # The same on every release, and as in the CPU plugin.
        if vllm_config.scheduler_config.async_scheduling and not vllm_config.speculative_config:
            vllm_config.scheduler_config.scheduler_cls = "tests.support.bursts.BurstScheduler"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """There is no attention backend, so a block keeps its size."""
