"""Small savings in vLLM's own work on every streamed token, which offset the work that we add."""

from dataclasses import fields
from operator import attrgetter

from vllm.entrypoints.generate.base.protocol import DeltaMessage, DeltaToolCall
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponseStreamChoice,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.serve.engine.protocol import UsageInfo
from vllm.v1.metrics.stats import RequestStateStats

from turnstile_vllm.speedups import Serving

_values_of = attrgetter(*(field.name for field in fields(RequestStateStats)))
_OF_A_CHUNK = (
    UsageInfo,
    DeltaToolCall,
    DeltaMessage,
    ChatCompletionResponseStreamChoice,
    ChatCompletionStreamResponse,
)
"""The models of a chunk. A model must be rebuilt before those that contain it, hence this order."""


def apply(serving: Serving) -> None:
    save_on_every_token()


def save_on_every_token() -> None:
    # vLLM copies these stats for each output. Without `__copy__`, `copy` uses the slow pickle protocol.
    RequestStateStats.__copy__ = _copied  # type: ignore[attr-defined]
    # These models inherit a validator that logs a client's unknown fields, but only the server creates them.
    for model in _OF_A_CHUNK:
        if model.__pydantic_decorators__.model_validators.pop("__log_extra_fields__", None):
            model.model_rebuild(force=True)


def _copied(stats: RequestStateStats) -> RequestStateStats:
    return RequestStateStats(*_values_of(stats))
