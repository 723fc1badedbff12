"""Sending the engine the block hashes of a long prompt, most of which are cached from an earlier turn.

The engine looks a prompt up in its prefix cache by a chain of hashes, one for each block of ids. It computes
the whole chain again on every turn, unless the request brings the hashes, as those from vLLM's Rust frontend
do. So we compute them here, with vLLM's own code, and cache them in batches. A batch's key is its owner, its
ids and the hash before it.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from cachetools import LRUCache
from msgspec import msgpack
from msgspec.structs import replace
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.engine import EngineCoreReadyResponse, EngineCoreRequest, PrefixHashConfig
from vllm.v1.request import Request

from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn
from turnstile.pacing import let_others_run
from turnstile.tokens import PackedIds
from turnstile_vllm import hooks
from turnstile_vllm.hooks import Hook
from turnstile_vllm.speedups import Serving

_BATCH = 64
_FEW_BLOCKS = 256
"""A prompt of up to this many blocks is left for the engine to hash."""
_AT_ONCE = 1024
"""The most blocks that are hashed without letting other requests run."""
_BYTES_PER_HASH = 80


class Engines:
    """Collects each engine's hashing configuration, which the engine sends only once, when it starts."""

    def __init__(self) -> None:
        self._configs: list[PrefixHashConfig | None] = []

    def record(self, take: Callable[[object, bytes], None], client: object, payload: bytes) -> None:
        take(client, payload)
        if payload:
            self._configs.append(msgpack.decode(payload, type=EngineCoreReadyResponse).prefix_hash_config)

    @property
    def config(self) -> PrefixHashConfig | None:
        """None unless all engines hash alike. With some algorithms, each engine has its own random seed."""
        first = next(iter(self._configs), None)
        return first if all(config == first for config in self._configs) else None


class Hashing:
    def __init__(self, gateway: Gateway, config: PrefixHashConfig, size: int) -> None:
        self._gateway = gateway
        self._config = config
        self._block = config.hash_block_size
        batch_bytes = _BATCH * (_BYTES_PER_HASH + 4 * self._block) + 4 * config.num_lookahead_tokens
        self._batches: LRUCache[Hashable, list[BlockHash]] = LRUCache(max(size // batch_bytes, 1))
        self._is_catching_up = False

    def pack(
        self, turn: Turn, pack: Callable[[EngineCoreRequest], EngineCoreRequest], request: EngineCoreRequest
    ) -> EngineCoreRequest:
        ids, packed = request.prompt_token_ids, pack(request)
        is_text = isinstance(ids, PackedIds) and not request.mm_features and request.prompt_embeds is None
        if not (is_text and self._blocks_in(packed) > _FEW_BLOCKS and _ENGINES.config == self._config):
            return packed
        known = self._known(turn.owner, packed)
        if self._blocks_in(packed) - len(known) <= _AT_ONCE:
            return replace(packed, block_hashes=self._hashed(turn.owner, packed, known))
        if not self._is_catching_up:
            self._is_catching_up = True
            self._gateway.spawn(self._catch_up(turn.owner, packed, known))
        return packed

    async def _catch_up(self, owner: str | None, request: EngineCoreRequest, known: list[BlockHash]) -> None:
        """Hash, a little at a time, a prompt that the engine had to hash itself, for its next turn to use."""
        try:
            while len(known) < self._blocks_in(request):
                await let_others_run()
                known = self._hashed(owner, request, known)
        finally:
            self._is_catching_up = False

    def _blocks_in(self, request: EngineCoreRequest) -> int:
        """How many blocks can be hashed. A block's hash also covers the lookahead tokens that follow it."""
        return (len(_ids_of(request)) - self._config.num_lookahead_tokens) // self._block

    def _known(self, owner: str | None, request: EngineCoreRequest) -> list[BlockHash]:
        hashes: list[BlockHash] = []
        for key in self._keys(owner, request, hashes):
            if (batch := self._batches.get(key)) is None:
                break
            hashes += batch
        return hashes

    def _hashed(
        self, owner: str | None, request: EngineCoreRequest, known: list[BlockHash]
    ) -> list[BlockHash]:
        """`known`, followed by up to `_AT_ONCE` more hashes. The new ones are cached."""
        end = (len(known) + _AT_ONCE) * self._block + self._config.num_lookahead_tokens
        start = replace(request, prompt_token_ids=_ids_of(request)[:end])
        hashes = Request.from_engine_core_request(start, self._hasher, list(known)).block_hashes
        kept = hashes[: len(known)]
        for key in self._keys(owner, start, kept):
            self._batches[key] = batch = hashes[len(kept) : len(kept) + _BATCH]
            kept += batch
        return hashes

    def _keys(
        self, owner: str | None, request: EngineCoreRequest, hashes: list[BlockHash]
    ) -> Iterator[Hashable]:
        """The cache key of each whole batch that follows `hashes`.

        A key depends on the hash before it, so the caller must append each batch to `hashes` before it takes
        the next key.
        """
        while len(hashes) + _BATCH <= self._blocks_in(request):
            start = len(hashes) * self._block
            ids = _ids_of(request)[start : start + _BATCH * self._block + self._config.num_lookahead_tokens]
            yield (
                owner,
                hashes[-1] if hashes else (request.cache_salt, repr(request.lora_request)),
                ids.tobytes(),
            )

    @cached_property
    def _hasher(self) -> Callable[[Request], list[BlockHash]]:
        config = self._config
        module: Any = kv_cache_utils
        module.NONE_HASH = config.none_hash  # Only an engine's process sets this global itself.
        algorithm = get_hash_fn_by_name(config.hash_algo)
        return kv_cache_utils.get_request_block_hasher(self._block, algorithm, config.num_lookahead_tokens)


def _ids_of(packed: EngineCoreRequest) -> "np.ndarray[tuple[int], np.dtype[np.int32]]":
    return np.asarray(packed.prompt_token_ids)


_ENGINES = Engines()

# fmt: off
HOOKS = (
    Hook("vllm.v1.engine.core_client:MPClient._apply_ready_response", "payload", Engines.record,
         "vLLM reads an engine's hashing configuration here, and does not keep it."),
    Hook("vllm.v1.engine.core_client:_with_packed_prompt", "request", Hashing.pack,
         "This makes the copy of a request that is sent to the engine, to which we add the hashes."),
)
# fmt: on


def prepare() -> None:
    hooks.install(_ENGINES, table=HOOKS)


def apply(serving: Serving) -> None:
    if (config := _ENGINES.config) and (size := serving.gateway.settings.token_cache_size // 2):
        hooks.install(Hashing(serving.gateway, config, size), table=HOOKS)
