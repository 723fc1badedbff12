"""PyTorch stand-ins for the native kernels that vLLM's standalone CPU runner calls.

Each has the name and the positional arguments of its wrapper in `vllm/_cpu_ops.py`, and does what the Triton
kernel of the same purpose does under `vllm/v1/worker/gpu/`.
"""

import torch

from turnstile_cpu.kernels import batch, sampling


def init_cpu_memory_env(memory_nodes: list[int]) -> None:
    """Leave memory unbound: pinning it to a NUMA node affects only speed."""


KERNELS = (
    init_cpu_memory_env,
    batch.gather_block_table_cpu,
    batch.compute_slot_mapping_cpu,
    batch.prepare_prefill_inputs_cpu,
    batch.prepare_pos_seq_lens_cpu,
    batch.combine_sampled_and_draft_tokens_cpu,
    batch.get_prompt_logprobs_token_ids_cpu,
    batch.post_update_cpu,
    sampling.apply_logit_bias_cpu,
    sampling.gumbel_sample_cpu,
)


def install() -> None:
    # vLLM looks each kernel up in its private op namespace on every call, and has no registry for them.
    for kernel in KERNELS:
        setattr(torch.ops._C, kernel.__name__, kernel)
