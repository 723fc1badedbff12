"""The savings on every token take effect, and change no result."""

from copy import copy
from dataclasses import astuple, fields
from unittest import mock

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.serve.engine import protocol
from vllm.v1.metrics.stats import RequestStateStats

from turnstile_vllm.speedups.savings import save_on_every_token

CALL = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{"}}
DELTAS = [{}, {"role": "assistant", "content": "é\n"}, {"reasoning": "hmm"}, {"tool_calls": [CALL]}]


def chunk(delta, **others):
    choice = {"index": 0, "delta": delta | others, "finish_reason": None, **others}
    return ChatCompletionStreamResponse(id="id", created=1, model="model", choices=[choice], **others)


def written():
    return [chunk(delta, unknown=1).model_dump_json(exclude_unset=True) for delta in DELTAS]


@pytest.fixture(scope="module", autouse=True)
def written_by_stock():
    before = written()
    save_on_every_token()
    return before


def test_chunks_are_written_as_before(written_by_stock):
    assert written() == written_by_stock


def test_only_requests_are_searched_for_unknown_fields():
    with mock.patch.object(protocol, "logger") as logger:
        chunk({}, unknown=1)
        assert not logger.debug.called
        ChatCompletionRequest(messages=[], unknown=1)
        assert logger.debug.called


def test_stats_are_copied_whole_and_without_pickling():
    values = tuple(range(1, len(fields(RequestStateStats)) + 1))
    stats = RequestStateStats(*values)
    with mock.patch.object(RequestStateStats, "__reduce_ex__", side_effect=AssertionError):
        copied = copy(stats)
    stats.num_generation_tokens = 0
    assert astuple(copied) == values
