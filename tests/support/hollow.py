"""A vLLM worker with no model and no device. It answers what the engine asks around its steps."""

from vllm.v1 import kv_cache_interface
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

LAYER = "model.layers.0.self_attn.attn"


class HollowWorker(WorkerBase):
    """The scheduler hands out the blocks of one attention layer's KV cache. No memory lies behind them."""

    def get_kv_cache_layer_configs(self):
        return {LAYER: FullAttentionManager.layer_config(kv_cache_interface.AttentionSpec(**self._shape()))}

    def get_kv_cache_spec(self):
        """What vLLM asks in its place, before 0.35."""
        return {LAYER: kv_cache_interface.FullAttentionSpec(**self._shape())}

    def _shape(self):
        return {
            "block_size": self.cache_config.block_size,
            "num_kv_heads": self.model_config.get_total_num_kv_heads(),
            "head_size": self.model_config.get_head_size(),
            "dtype": self.model_config.dtype,
        }

    def get_supported_kv_cache_layouts(self):
        return [layout.name for layout in get_supported_kv_cache_layouts([])]

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes or 2**30

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _nothing(self, *args, **kwargs):
        pass

    init_device = load_model = initialize_from_config = update_max_model_len = _nothing
    execute_dummy_batch = probe_forward = synchronize_device = reset_encoder_cache = _nothing
    get_kv_connector_handshake_metadata = sleep = wake_up = _nothing

    def _done(self, adapter):
        return True

    add_lora = remove_lora = pin_lora = _done
