"""Kernels that shape the logits and draw a token. `expanded_idx_mapping[row]` indexes a row's settings."""

import numpy as np
import torch
from torch import Tensor

from turnstile_cpu.limits import refuse


def apply_logit_bias_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens` in place, in that order."""
    for scores, index, position in zip(
        logits, expanded_idx_mapping.tolist(), positions.tolist(), strict=True
    ):
        if count := int(num_allowed_token_ids[index]):
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed_token_ids[index, :count]] = False
            scores.masked_fill_(banned, -torch.inf)

        if count := int(num_logit_bias[index]):
            scores[logit_bias_token_ids[index, :count]] += logit_bias[index, :count]

        if (count := int(num_stop_token_ids[index])) and position + 1 < min_lens[index]:
            stops = stop_token_ids[index, :count]
            unmasked = scores[stops]
            scores[stops] = -torch.inf
            # A finished grammar allows nothing but a stop, and then it outranks `min_tokens`.
            if check_all_masked_rows and restore_when_all_masked[index] and scores.isneginf().all():
                scores[stops] = unmasked


def gumbel_sample_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw a token for each row: the largest logit, after Gumbel noise unless the temperature is 0."""
    refuse({"speculative decoding": is_drafting})
    del use_fp64  # The noise is always float64.
    sampled = logits.argmax(dim=-1)
    for row, (index, position) in enumerate(
        zip(expanded_idx_mapping.tolist(), positions.tolist(), strict=True)
    ):
        if heat := float(temperature[index]):
            # The noise depends on seed and position alone, so batching and preemption leave a draw as it is.
            noise = np.random.default_rng([int(seeds[index]) % 2**64, position]).gumbel(size=logits.shape[1])
            scores = logits[row] / heat if apply_temperature else logits[row]
            sampled[row] = (scores + torch.from_numpy(noise)).argmax()
    return sampled
