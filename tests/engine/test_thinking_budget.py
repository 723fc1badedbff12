"""The tokens that we take for forced by a thinking budget, beside vLLM's own sampler."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from turnstile.inflight.thinking import ThinkingBudget

SAMPLER = pytest.importorskip("vllm.v1.worker.cpu.sampler", reason="vLLM 0.33 has no CPU sampler")
VOCABULARY = range(8)


def generate(budget, forced_end, prompt, chance):
    """A random reply, and the positions at which the sampler left no choice."""
    ids, forced, first = list(prompt), [], np.zeros(1, dtype=int)
    config = SimpleNamespace(
        reasoning_start_token_ids=budget.start,
        reasoning_end_token_ids=forced_end,
        natural_reasoning_end_token_ids=budget.end,
    )
    sampler = SAMPLER.CPUThinkingBudgetState(
        requests := SimpleNamespace(max_num_reqs=1, device="cpu"), config
    )
    sampler.add_request(0, SimpleNamespace(thinking_token_budget=budget.tokens))
    step = SimpleNamespace(
        idx_mapping_np=first, expanded_idx_mapping=first, expanded_local_pos=first, input_ids=first
    )
    for position in range(40):
        requests.all_token_ids, requests.total_len = np.array([ids]), [len(ids)]
        sampler.apply(logits := torch.zeros(1, len(VOCABULARY)), step)
        if logits.any():
            forced.append(position)
        ids.append(int(logits.argmax()) if logits.any() else chance.choice(VOCABULARY))
    return ids[len(prompt) :], forced


@pytest.mark.parametrize(
    ("start", "end", "forced_end"), [([1], [2], [2]), ([1], [2], [5, 6, 2]), ([1, 3], [1, 2], [5, 1, 2])]
)
def test_we_mask_just_the_tokens_that_vllm_forces(start, end, forced_end):
    chance, seen = random.Random(0), 0
    for _ in range(100):
        budget = ThinkingBudget(chance.randrange(6), start, end)
        prompt = chance.choices(VOCABULARY, k=chance.randrange(1, 12))
        reply, forced = generate(budget, forced_end, prompt, chance)
        assert list(budget.forced(prompt, reply)) == forced
        seen += len(forced)
    assert seen
