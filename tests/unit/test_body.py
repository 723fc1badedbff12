"""Measuring a JSON body without parsing it."""

import asyncio
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnstile.api import body, counts
from turnstile.errors import Refusal
from turnstile.settings import Settings

TEXT = st.text('\\"[]{},:a\n', max_size=6)
JSON = st.recursive(TEXT | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def shape(value):
    """The depth of a JSON value, and how many containers it has."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [shape(item) for item in (value.values() if isinstance(value, dict) else value)]
    return 1 + max((depth for depth, _ in inner), default=0), 1 + sum(count for _, count in inner)


def parse(value, **limits):
    return asyncio.run(body.parse_json(json.dumps(value).encode(), None, Settings.model_construct(**limits)))


@given(st.lists(JSON), st.integers(2, 40))
def test_brackets_count_only_outside_strings_wherever_the_slices_fall(value, size):
    depth, containers = shape(value)
    with mock.patch.object(body, "_SLICE", size):
        assert parse(value, max_json_depth=depth, max_json_containers=containers) == value
        with pytest.raises(Refusal, match="nesting"):
            parse(value, max_json_depth=depth - 1)
        with pytest.raises(Refusal, match="objects and arrays"):
            parse(value, max_json_containers=containers - 1)


def commas(value):
    inner = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return max(len(inner) - 1, 0) + sum(map(commas, inner))


@given(st.lists(JSON | st.floats(allow_nan=False), min_size=2), st.integers(2, 40))
def test_values_are_counted_by_their_commas_alone_in_a_body_and_in_its_tool_calls(value, size):
    calls = {"input": [{"arguments": '"cut, in, a, string'}, {"arguments": json.dumps(value)}]}
    with mock.patch.object(body, "_SLICE", size), mock.patch.object(counts, "_SLICE", size):
        assert parse(value, max_json_values=commas(value)) == value
        assert counts.values_in(json.dumps(value)) == commas(value)
        counts.check_messages(calls, "input", Settings.model_construct(max_json_values=commas(value)))
        with pytest.raises(Refusal, match="values"):
            parse(value, max_json_values=commas(value) - 1)
        with pytest.raises(Refusal, match="values in tool calls"):
            counts.check_messages(calls, "input", Settings.model_construct(max_json_values=commas(value) - 1))
