"""A vLLM attention backend: causal attention over the paged KV cache, one request at a time."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from turnstile_cpu.limits import refuse


@dataclass(frozen=True, slots=True)
class Request:
    """One request's part in a step."""

    queries: slice
    """Where the request's tokens are in the batch."""
    blocks: Tensor
    """The cache blocks that hold its context, in order."""
    length: int
    """How many tokens its context has, including this step's."""
    visible: Tensor | None
    """[queries, length]: the causal mask, or None for a lone query, which sees everything."""


@dataclass(frozen=True)
class Step(AttentionMetadata):
    requests: list[Request]


class Builder(AttentionMetadataBuilder[Step]):
    """Computes, once for each step, the metadata that every layer needs."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        refuse({"non-causal attention": batch.causal is not True})
        requests = []
        for row, (start, end) in enumerate(pairwise(batch.query_start_loc.tolist())):
            count, length = end - start, int(batch.seq_lens[row])
            blocks = batch.block_table_tensor[row, : cdiv(length, self.kv_cache_spec.block_size)]
            visible = torch.ones(count, length, dtype=torch.bool).tril_(length - count) if count > 1 else None
            requests.append(Request(slice(start, end), blocks, length, visible))
        return Step(requests)


class Impl(AttentionImpl[Step]):
    """One layer. Its cache is [blocks, KV heads, tokens in a block, key then value]."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **options: object,
    ) -> None:
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                "sliding-window attention": sliding_window is not None,
                "a KV cache dtype other than auto": kv_cache_dtype != "auto",
                "soft-capped attention": logits_soft_cap,
                "non-causal attention": attn_type != AttentionType.DECODER,
                "a KV cache shared between layers": kv_sharing_target_layer_name is not None,
                "attention sinks": sinks is not None,
                **{f"the attention option {name}": value is not None for name, value in options.items()},
            }
        )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        # A padding token's slot is negative. Slot 0 is in vLLM's null block, which no request reads.
        slots = slot_mapping.clamp(min=0)
        block_size = kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key, value), dim=-1)

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Attend from `query` into `output`. This step's keys and values are in the cache already."""
        refuse({"quantised attention output": output_scale is not None or output_block_scale is not None})
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        for request in attn_metadata.requests:
            blocks = kv_cache.transpose(1, 2).index_select(0, request.blocks)
            context = _by_head(blocks.flatten(0, 1)[: request.length])
            attended = scaled_dot_product_attention(
                _by_head(query[request.queries]),
                context[..., : self.head_size],
                context[..., self.head_size :],
                attn_mask=request.visible,
                scale=self.scale,
                enable_gqa=True,
            )
            output[request.queries] = attended[0].transpose(0, 1)
        return output


def _by_head(tokens: Tensor) -> Tensor:
    """[tokens, heads, channels] as [1, heads, tokens, channels]: PyTorch's fused kernel wants a batch."""
    return tokens.transpose(0, 1).unsqueeze(0)


class Backend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # The name must be one of vLLM's AttentionBackendEnum.

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Token-major, so that gathering a context copies whole blocks.
        return (KVCacheLayout.LBNHC,)
