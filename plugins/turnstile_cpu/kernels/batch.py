"""Kernels that turn per-request state into a step's inputs, and record what the step produced.

A request has a *row* in this step's batch and an *index* into the state that outlives the step:
`idx_mapping[row]` is the index. Its tokens are `query_start_loc[row]:query_start_loc[row + 1]` of the batch.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from turnstile_cpu.limits import refuse


def _requests(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each row's index, and the start and end of its tokens."""
    for index, (start, end) in zip(idx_mapping.tolist(), pairwise(query_start_loc.tolist()), strict=True):
        yield index, start, end


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, idx_mapping: Tensor, num_blocks: Tensor, num_reqs_padded: int
) -> None:
    output[len(idx_mapping) : num_reqs_padded] = 0
    for row, index in enumerate(idx_mapping.tolist()):
        used = int(num_blocks[index])
        output[row, :used] = block_table[index, :used]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        owners = idx_mapping.repeat_interleave(query_start_loc.diff())
        positions = positions[: len(owners)]
        blocks = block_table[owners, positions // block_size].long()
        slot_mapping[: len(owners)] = blocks * block_size + positions % block_size


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    del next_prefill_tokens  # An output that only a draft model reads, and this runner refuses those.
    for index, start, end in _requests(idx_mapping, query_start_loc):
        computed = int(num_computed_tokens[index])
        if computed < prefill_len[index]:
            input_ids[start:end] = all_token_ids[index, computed : computed + end - start]


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    seq_lens[len(idx_mapping) :] = 0
    for row, (index, start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        computed = int(num_computed_tokens[index])
        seq_lens[row] = computed + end - start
        pos[start:end] = torch.arange(computed, computed + end - start)


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feed each decoding request its last token. Returns the tokens whose logits are wanted."""
    one_logit_each = num_logits == len(idx_mapping) and bool((cu_num_logits.diff() == 1).all())
    refuse(
        {"speculative decoding": draft_tokens.numel() or num_new_sampled_tokens != 1 or not one_logit_each}
    )
    last = query_start_loc[1:].long() - 1
    decoding = seq_lens > prefill_len[idx_mapping]
    input_ids[last[decoding]] = last_sampled_tokens[idx_mapping[decoding], 0].to(input_ids.dtype)
    return last


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token that follows each token of the batch."""
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for index, start, end in _requests(idx_mapping, query_start_loc):
        first = int(num_computed_tokens[index]) + 1
        # This is one token short if the request fills the context. vLLM drops that row.
        following = all_token_ids[index, first : first + end - start]
        targets[start : start + len(following)] = following
    return targets


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    refuse({"running token counts": output_bin_counts is not None})
    for row, (index, start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        num_computed_tokens[index] += end - start - num_rejected[row]
        for token in sampled_tokens[row, : num_sampled[row]].tolist():
            last_sampled_tokens[index] = token
            # A request that fills the context samples one token more than its history has room for.
            if total_len[index] < all_token_ids.shape[1]:
                all_token_ids[index, total_len[index]] = token
            total_len[index] += 1
