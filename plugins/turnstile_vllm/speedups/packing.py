"""Sparing vLLM two passes over the ids of a long prompt, which the piece cache has as an array already."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from vllm.renderers import BaseRenderer
from vllm.v1.engine import EngineCoreRequest

from turnstile.tokens import PackedIds
from turnstile_vllm import hooks
from turnstile_vllm.hooks import Hook
from turnstile_vllm.speedups import Serving


class Packing:
    def validate(self, validate: Callable[..., None], token_ids: Sequence[int], **how: Any) -> None:
        """vLLM looks only at the least id and the greatest."""
        ids = _array_of(token_ids)
        validate(token_ids if ids is None else [int(ids.min()), int(ids.max())], **how)

    def pack(
        self, pack: Callable[[EngineCoreRequest], EngineCoreRequest], request: EngineCoreRequest
    ) -> EngineCoreRequest:
        ids = _array_of(request.prompt_token_ids)
        return pack(request) if ids is None else replace(request, prompt_token_ids=ids)


# fmt: off
HOOKS = (
    Hook("vllm.renderers.base:BaseRenderer.validate_token_ids", "token_ids", Packing.validate,
         "It finds the range of the ids in Python."),
    Hook("vllm.v1.engine.core_client:_with_packed_prompt", "request", Packing.pack,
         "It makes the array again, id by id."),
)
# fmt: on


def apply(serving: Serving) -> None:
    renderer = serving.llm.renderer
    if type(renderer).validate_token_ids is BaseRenderer.validate_token_ids:  # Not one with rules of its own.
        hooks.install(Packing(), on=[renderer], table=HOOKS)


def _array_of(ids: object) -> "np.ndarray[Any, Any] | None":
    return np.frombuffer(ids.packed, np.int32) if isinstance(ids, PackedIds) and ids.packed else None
