"""vLLM's CPU worker, changed so that it needs no compiler and can ban repeated n-grams."""

from typing import cast

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  It patches torch for the CPU, and must precede the runner.
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.cpu.logits_processors import LogitsProcRequestState
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.worker_base import CompilationTimes

from turnstile_cpu import linear
from turnstile_cpu.limits import refusing_missing_kernels
from turnstile_cpu.ngrams import NoRepeatNGrams
from turnstile_vllm import compatibility, names

# vLLM gives a handler only to loggers under its own name.
logger = init_logger("vllm.turnstile_cpu")


class Worker(CPUWorker):
    def init_device(self) -> None:
        compatibility.require(compatibility.faults(names.CPU))
        # This is logged here because a server has many processes, but only one worker for each engine.
        if self.parallel_config.data_parallel_index == 0:
            logger.warning(
                "Turnstile's CPU plugin is on, because there is no accelerator and this build of vLLM has no "
                "CPU kernels. It is for trying and testing, not for production."
            )
        if self.compilation_config.mode == CompilationMode.NONE:
            # Even in this mode, vLLM would compile its logprob and min_p helpers when they are first used.
            torch.compiler.set_stance("force_eager")
        super().init_device()  # type: ignore[no-untyped-call]

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with refusing_missing_kernels():
            super().load_model(load_dummy_weights=load_dummy_weights)
        # Dynamo cannot trace our product. And it adds the bias separately, which in 16 bits rounds twice.
        if self.compilation_config.mode == CompilationMode.NONE and self.model_config.dtype == torch.float32:
            linear.install(self.get_model())

        # vLLM would pick native kernels on Arm, and Triton's where CUDA_VISIBLE_DEVICES is empty; it has no
        # setting for the choice.
        sampler.apply_top_k_top_p = _top_k_top_p  # type: ignore[attr-defined]

        # This runner refuses --logits-processors, so ours joins its sampler's own list.
        runner = cast(StandaloneCPUModelRunner, self.model_runner)
        if runner.sampler is not None:
            requests = LogitsProcRequestState.from_request_state(runner.req_states)
            runner.sampler.logits_processors.append(NoRepeatNGrams(self.vllm_config, requests))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # Run one token through the model, so that a missing kernel fails the start and not the first request.
        with refusing_missing_kernels():
            self.execute_dummy_batch()
        return super().compile_or_warm_up_model()


def _top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None, has_topp_only_rows: bool = True
) -> torch.Tensor:
    del has_topp_only_rows  # A hint that lets the Triton kernel skip work.
    return apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)
