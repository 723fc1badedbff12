"""`no_repeat_ngram_size`, as in transformers. vLLM's own processor needs the GPU runner's buffers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.cpu.logits_processors import LogitsContext, LogitsProcessor, LogitsProcRequestState

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams

FIELD = "no_repeat_ngram_size"


def ngram_size(params: SamplingParams) -> int:
    """The size that a request asks for; 0 bans nothing."""
    size = (params.extra_args or {}).get(FIELD, 0)
    if type(size) is not int or not 0 <= size < 2**31:
        raise VLLMValidationError(f"{FIELD} must be an integer in [0, 2**31).", parameter=FIELD, value=size)
    return size


def repeating_tokens(history: torch.Tensor, size: int) -> torch.Tensor:
    """The tokens that, coming next, would complete an n-gram that `history` already holds."""
    if not 0 < size <= len(history):
        return history[:0]
    ngrams = history.unfold(0, size, 1)
    return ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(dim=1), -1]


class NoRepeatNGrams(LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._requests = req_states
        self._sizes = [0] * req_states.max_num_reqs

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._sizes[req_idx] = ngram_size(sampling_params)
        return self._sizes[req_idx] > 0

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        for row, index in enumerate(ctx.expanded_idx_mapping.tolist()):
            if size := self._sizes[index]:
                history = self._requests.all_token_ids[index, : ctx.pos[row] + 1]
                banned = repeating_tokens(history, size)
                # A prompt may hold ids, such as an image's, that the model has no logit for.
                logits[row, banned[banned < logits.shape[1]]] = -torch.inf
        return logits
