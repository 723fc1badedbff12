"""Savings in vLLM's own work on every streamed token, which pay for ours."""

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
"""Each comes before those that hold it."""


def apply(serving: Serving) -> None:
    save_on_every_token()


def save_on_every_token() -> None:
    # Each output gets a copy, which `copy` would otherwise make the slow way, by the pickle protocol.
    RequestStateStats.__copy__ = _copied  # type: ignore[attr-defined]
    # They inherit a search for fields that a client should not have sent, though only the server writes them.
    for model in _OF_A_CHUNK:
        if model.__pydantic_decorators__.model_validators.pop("__log_extra_fields__", None):
            model.model_rebuild(force=True)


def _copied(stats: RequestStateStats) -> RequestStateStats:
    return RequestStateStats(*_values_of(stats))
