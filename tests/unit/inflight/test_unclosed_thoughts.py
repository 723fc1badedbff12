"""The servers and requests on which a looping thought is cut, because the engine could not go on from it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from turnstile_vllm.rescue import Rescue

MARKER = [7]
GRAMMAR = {"request.sampling_params.structured_outputs": "a grammar"}
IMAGE = {"request.mm_features": ["an image"]}
DECODE_LEG = {"request.sampling_params.extra_args": {"kv_transfer_params": {"do_remote_prefill": True}}}
IN_REASONING = {"llm.vllm_config.structured_outputs_config.enable_in_reasoning": True}
SHARED_MEMORY = {"llm.vllm_config.model_config.multimodal_config.mm_processor_cache_type": "shm"}
ORDINARY = {
    "gateway.model.is_harmony": False,
    "llm.model_config.max_model_len": 100,
    "llm.vllm_config.model_config.return_sampling_mask": False,
    "llm.vllm_config.aux_output_config.enable_return_routed_experts": False,
    "llm.vllm_config.structured_outputs_config.enable_in_reasoning": False,
    "request.mm_features": None,
    "request.prompt_embeds": None,
    "request.reasoning_ended": False,
    "request.sampling_params.extra_args": None,
    "request.sampling_params.max_tokens": None,
    "request.sampling_params.structured_outputs": None,
    "request.sampling_params.trace_decode_token_ids": None,
}


@pytest.mark.parametrize(
    ("changes", "closes"),
    [
        pytest.param({}, True, id="ordinary"),
        pytest.param(GRAMMAR, True, id="grammar"),
        pytest.param(IN_REASONING, True, id="no grammar to bind the thought"),
        pytest.param(GRAMMAR | IN_REASONING, False, id="grammar over the thought"),
        pytest.param(GRAMMAR | IN_REASONING | {"gateway.model.is_harmony": True}, True, id="Harmony's"),
        pytest.param({"request.prompt_embeds": "embeddings"}, False, id="embeddings"),
        pytest.param(IMAGE, True, id="image"),
        pytest.param(IMAGE | SHARED_MEMORY, False, id="image in shared memory"),
        pytest.param(IMAGE | DECODE_LEG, False, id="image from another server"),
        pytest.param(SHARED_MEMORY | DECODE_LEG, True, id="no image"),
        pytest.param({"request.sampling_params.trace_decode_token_ids": [1]}, False, id="replay"),
        pytest.param({"llm.vllm_config.model_config.return_sampling_mask": True}, False, id="masks"),
        pytest.param(
            {"llm.vllm_config.aux_output_config.enable_return_routed_experts": True}, False, id="experts"
        ),
    ],
)
def test_a_thought_is_closed_only_if_the_engine_can_go_on_from_it(changes, closes):
    given = Mock(**ORDINARY | changes)
    choice = SimpleNamespace(prompt=[1], reply=SimpleNamespace(tokens=[2]))
    rescue = Rescue(given.llm, given.gateway, lambda choice, arguments: MARKER)
    assert list(rescue.marker(given.request, choice)) == (MARKER if closes else [])
