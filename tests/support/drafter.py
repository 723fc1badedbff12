"""vLLM's own n-gram proposer. It is two GPU kernels, which Triton's interpreter runs here on the CPU."""

import os
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch


class NgramDrafter:
    def __init__(self, config):
        self._tokens = torch.zeros(
            (config.scheduler_config.max_num_seqs, config.model_config.max_model_len), dtype=torch.int32
        )
        self._lengths = torch.zeros(len(self._tokens), dtype=torch.int32)
        states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self._tokens), total_len=SimpleNamespace(gpu=self._lengths)
        )
        self._speculator = _interpreted().NgramGPUSpeculator(config, torch.device("cpu"), states)

    def propose(self, sequences):
        """The draft for each of these lists of ids."""
        for row, sequence in enumerate(sequences):
            self._tokens[row, : len(sequence)] = torch.tensor(sequence)
            self._lengths[row] = len(sequence)
        count = len(sequences)
        for_models = (
            *("attn_metadata", "slot_mappings", "last_hidden_states", "aux_hidden_states"),
            *("num_rejected", "next_prefill_tokens", "temperature", "seeds"),
        )
        return self._speculator.propose(
            SimpleNamespace(num_reqs=count, idx_mapping=torch.arange(count)),
            num_sampled=torch.ones(count, dtype=torch.int32),
            last_sampled=torch.tensor([sequence[-1] for sequence in sequences]),
            **dict.fromkeys(for_models),
        ).tolist()


def _interpreted():
    assert os.environ["TRITON_INTERPRET"] == "1"
    import triton

    # Where it finds no GPU, vLLM puts placeholders under these names. Its other kernels may keep them.
    import_module("vllm.v1.worker.gpu.spec_decode.speculator")
    with mock.patch.multiple("vllm.triton_utils", HAS_TRITON=True, triton=triton, tl=triton.language):
        return import_module("vllm.v1.worker.gpu.spec_decode.ngram.speculator")
