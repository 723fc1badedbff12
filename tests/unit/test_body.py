"""Measuring a JSON body without parsing it."""

import asyncio
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnstile.api import body
from turnstile.errors import Refusal
from turnstile.settings import Settings

TEXT = st.text('\\"[]{},:a\n', max_size=6)
JSON = st.recursive(TEXT | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def shape(value):
    """Its depth, and how many containers it has."""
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
