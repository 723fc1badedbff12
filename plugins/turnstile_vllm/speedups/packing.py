"""Saving two of vLLM's passes over a long prompt's ids, by using the array that the piece cache has."""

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
        """vLLM checks only the smallest id and the largest, so give it just those."""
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
         "vLLM finds the smallest and largest id in Python, which is slower than numpy."),
    Hook("vllm.v1.engine.core_client:_with_packed_prompt", "request", Packing.pack,
         "vLLM would build the array again, one id at a time."),
)
# fmt: on


def apply(serving: Serving) -> None:
    renderer = serving.llm.renderer
    # A renderer that overrides the check may look at more than the range of the ids.
    if type(renderer).validate_token_ids is BaseRenderer.validate_token_ids:
        hooks.install(Packing(), on=[renderer], table=HOOKS)


def _array_of(ids: object) -> "np.ndarray[Any, Any] | None":
    return np.frombuffer(ids.packed, np.int32) if isinstance(ids, PackedIds) and ids.packed else None
