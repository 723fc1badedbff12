"""Judging a response or an event by the Open Responses schema, and by OpenAI's SDK in its strict mode."""

import json
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

SCHEMA = Path(__file__).parents[2].parent / "shared" / "open-responses" / "openapi.json"

_SDK = TypeAdapter(Response | ResponseStreamEvent)


@cache
def _validators():
    """By the `type` of an event, and under None for a response."""
    document = json.loads(SCHEMA.read_text())
    schemas = document["components"]["schemas"]
    names = {
        schema["properties"]["type"]["enum"][0]: name
        for name, schema in schemas.items()
        if name.endswith("StreamingEvent")
    }
    return {
        kind: Draft202012Validator({**document, "$ref": f"#/components/schemas/{name}"})
        for kind, name in (names | {None: "ResponseResource"}).items()
    }


def assert_conforms(*sent):
    for one in sent:
        _SDK.validate_python(one)
    if not SCHEMA.exists():
        pytest.skip("The Open Responses schema is not beside this checkout.")
    for one in sent:
        if kind := one.get("type"):  # The two name these events differently, and we go by OpenAI.
            one = {**one, "type": kind.replace("response.reasoning_text.", "response.reasoning.")}
        _validators()[one.get("type")].validate(one)
