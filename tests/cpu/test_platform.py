"""When the plugin is on, what it defaults to and what it refuses, all through vLLM's own code."""

import json

import pytest

from tests.cpu import remote

GIB = 2**30
MROPE = {"rope_type": "default", "rope_theta": 10000, "mrope_section": [8, 12, 12]}
OURS, NONE = "TorchCpuPlatform", "UnspecifiedPlatform"


def refusal(feature):
    return pytest.raises(remote.RemoteError, match=f"Turnstile's CPU plugin does not support [^:]*{feature}")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with three more platform plugins installed in it."""
    site = tmp_path_factory.mktemp("site")
    (site / "others.py").write_text(
        "active = lambda: 'others.Active'\nidle = lambda: None\nbroken = lambda: 1 / 0"
    )
    info = site / "others-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: others\nVersion: 1")
    entries = [f"{name} = others:{name}" for name in ("active", "idle", "broken")]
    (info / "entry_points.txt").write_text("\n".join(["[vllm.platform_plugins]", *entries]))
    return site


@pytest.mark.parametrize(
    ("allowed", "builtin", "chosen"),
    [
        ("turnstile", None, OURS),
        ("", None, NONE),
        ("turnstile", "cuda", "cuda"),
        ("turnstile", "rocm", "rocm"),
        ("turnstile", "cpu", "cpu"),
        ("turnstile,active", None, "Active"),
        ("turnstile,idle", None, OURS),
        ("broken,turnstile", None, OURS),
    ],
)
def test_it_is_on_only_when_named_and_nothing_else_can_run(plugin, site, allowed, builtin, chosen):
    assert plugin(remote.chosen_platform, allowed, builtin, site) == chosen


def test_being_installed_does_not_turn_it_on(plugin, tmp_path):
    assert plugin(remote.chosen_platform, None, None, tmp_path) == NONE


@pytest.mark.parametrize(
    ("path", "default", "flags", "explicit"),
    [
        ("model_config.dtype", "torch.float32", {"dtype": "bfloat16"}, "torch.bfloat16"),
        ("cache_config.block_size", 16, {"block_size": 64}, 64),
        ("cache_config.kv_cache_memory_bytes", GIB, {"kv_cache_memory_bytes": 2**29}, 2**29),
        ("cache_config.kv_cache_memory_bytes", GIB, {"gpu_memory_utilization": 0.2}, None),
        (
            "cache_config.kv_cache_memory_bytes",
            GIB,
            {"environment": {"VLLM_CPU_KVCACHE_SPACE": "2"}},
            2 * GIB,
        ),
        (
            "parallel_config.worker_cls",
            "turnstile_cpu.worker.Worker",
            {"worker_cls": "my.Worker"},
            "my.Worker",
        ),
        ("parallel_config.distributed_executor_backend", "uni", {"distributed_executor_backend": "mp"}, "mp"),
        ("compilation_config.mode", "NONE", {"compilation_config": {"mode": 3}}, "DYNAMO_TRACE_ONCE"),
    ],
)
def test_a_flag_beats_the_default(plugin, path, default, flags, explicit):
    assert plugin(remote.setting, path) == default
    assert plugin(remote.setting, path, **flags) == explicit


def test_the_default_cache_grows_to_hold_a_long_context(plugin):
    context = 65_536
    context_bytes = context * 30 * 3 * 2 * 64 * 4  # layers, KV heads, key and value, head size, float32
    overrides = {"max_position_embeddings": context}
    size = plugin(remote.setting, "cache_config.kv_cache_memory_bytes", hf_overrides=overrides)
    assert context_bytes < size < 1.01 * context_bytes


@pytest.mark.parametrize(
    ("flags", "feature"),
    [
        ({"tensor_parallel_size": 3}, "tensor or pipeline parallelism"),
        ({"pipeline_parallel_size": 2}, "tensor or pipeline parallelism"),
        ({"kv_cache_dtype": "fp8"}, "KV cache dtype"),
        ({"quantization": "fp8", "dtype": "bfloat16"}, "quantised weights"),
        ({"compilation_config": {"custom_ops": ["all"]}}, "custom ops"),
        ({"compilation_config": {"custom_ops": ["+rms_norm"]}}, "custom ops"),
        ({"hf_overrides": {"num_local_experts": 4}}, "mixture-of-experts"),
        ({"hf_overrides": {"is_encoder_decoder": True}}, "encoder-decoder"),
        ({"hf_overrides": {"rope_parameters": MROPE}}, "M-RoPE"),
    ],
)
def test_a_config_it_cannot_compute_is_refused(plugin, flags, feature):
    with refusal(feature):
        plugin(remote.setting, "model_config.dtype", **flags)


def test_a_state_space_model_is_refused(plugin, tmp_path):
    config = {"model_type": "mamba2", "architectures": ["Mamba2ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with refusal("Mamba"):
        plugin(remote.setting, "model_config.dtype", model=str(tmp_path), skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"per_layer_sliding_window": 128}, "sliding-window"),
        ({"logits_soft_cap": 30.0}, "soft-capped"),
        ({"alibi_slopes": [0.5, 0.25]}, "ALiBi"),
        ({"sinks": [0.0, 0.0]}, "sinks"),
        ({"attn_type": "encoder_only"}, "non-causal"),
        ({"attn_type": "encoder_decoder"}, "non-causal"),
        ({"kv_sharing_target_layer_name": "layers.0.attn"}, "shared between layers"),
        ({"dual_chunk_attention_config": {}}, "option dual_chunk_attention_config"),
    ],
)
def test_an_attention_layer_it_cannot_compute_is_refused_as_it_is_built(plugin, options, feature):
    with refusal(feature):
        plugin(remote.build_attention_layer, **options)


def test_attention_options_that_are_off_are_accepted(plugin):
    plugin(remote.build_attention_layer, logits_soft_cap=0.0, sinks=None, dual_chunk_attention_config=None)


@pytest.mark.parametrize(
    ("need", "feature"), [("use_mla", "MLA"), ("use_sparse", "sparse"), ("use_mm_prefix", "non-causal")]
)
def test_another_kind_of_attention_is_refused(plugin, need, feature):
    with refusal(feature):
        plugin(remote.select_attention_backend, **{need: True})


def test_batch_invariance_is_refused(plugin):
    plugin(remote.set_environment, {"VLLM_BATCH_INVARIANT": "1"})
    try:
        with refusal("batch invariance"):
            plugin(remote.select_attention_backend)
    finally:
        plugin(remote.set_environment, {"VLLM_BATCH_INVARIANT": "0"})


def test_a_missing_native_kernel_is_refused_by_name(plugin):
    with refusal("native kernel 'gelu_new'"):
        plugin(remote.build_activation, "NewGELU")


def test_other_attribute_errors_are_not_taken_for_missing_kernels(plugin):
    with pytest.raises(remote.RemoteError, match=r"^AttributeError"):
        plugin(remote.build_activation, "NoSuchActivation")
