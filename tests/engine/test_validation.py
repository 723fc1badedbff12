"""The faster validator accepts the same values as vLLM's own, and gives the same results."""

import random
from collections.abc import Iterator
from copy import deepcopy
from itertools import product

import pytest
from pydantic import BaseModel, ValidationError
from pydantic_core import SchemaValidator
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses import protocol
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from turnstile_vllm.speedups.validation import quickened

DOCUMENT = ResponsesRequest.model_json_schema()
SIMPLEST = {"string": "a", "integer": 1, "number": 1.5, "boolean": True, "array": [], "null": None}


def example(schema):
    """The smallest value that a JSON schema accepts."""
    match schema:
        case {"$ref": reference}:
            return example(DOCUMENT["$defs"][reference.rpartition("/")[2]])
        case {"const": value} | {"enum": [value, *_]}:
            return value
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return example(first)
        case {"type": "object"}:
            fields = schema.get("properties", {})
            return {
                name: example(fields[name])
                for name in ("type", *schema.get("required", ()))
                if name in fields
            }
    return SIMPLEST.get(schema.get("type"))


ITEMS = [example(member) for member in DOCUMENT["$defs"]["ResponseInputList"]["items"]["anyOf"]]


def variants(item, dice):
    yield item
    for key in item:
        yield {name: value for name, value in item.items() if name != key}
        for wrong in (None, 7, ["a"], "unheard of"):
            yield item | {key: wrong}
    for other in dice.sample(ITEMS, 5):
        yield other | item


def laid_open(value):
    """`value` as plain data, with each part's class. Reading its iterators makes pydantic validate them."""
    match value:
        case BaseModel():
            return type(value), laid_open(dict(value))
        case dict():
            return {key: laid_open(entry) for key, entry in value.items()}
        case list() | Iterator():
            return type(value), [laid_open(entry) for entry in value]
    return value


def outcome(validator, item):
    try:
        return laid_open(validator.validate_python({"input": [deepcopy(item)]}, from_attributes=True).input)
    except Exception as error:
        return type(error)


@pytest.fixture(scope="module")
def ours():
    return SchemaValidator(quickened(ResponsesRequest.__pydantic_core_schema__))


def test_every_kind_of_item_fares_as_on_stock_whole_or_damaged(ours, monkeypatch):
    monkeypatch.setattr(protocol, "random_uuid", lambda: "made up")
    dice, theirs = random.Random(0), ResponsesRequest.__pydantic_validator__
    assert sum(isinstance(outcome(theirs, item), tuple) for item in ITEMS) > 70
    for item in ITEMS:
        for variant in variants(item, dice):
            assert outcome(ours, variant) == outcome(theirs, variant), variant


def test_an_item_is_tried_only_as_what_its_type_allows(ours):
    with pytest.raises(ValidationError) as raised:
        ours.validate_python({"input": [{"type": "function_call_output"}]})
    tried = {error["loc"][4] for error in raised.value.errors() if len(error["loc"]) > 4}
    assert tried == {"FunctionCallOutput", "ResponseFunctionToolCallOutputItem"}


def test_every_kind_of_message_fares_as_on_stock_whole_or_damaged():
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "a"}}]
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    extras = [
        {},
        {"name": "a"},
        {"tool_call_id": "a"},
        {"tool_calls": [call], "reasoning": "a"},
        {"other": 1},
    ]
    roles = ["system", "developer", "user", "assistant", "tool", "function", "unheard of"]
    validators = (
        ChatCompletionRequest.__pydantic_validator__,
        SchemaValidator(quickened(ChatCompletionRequest.__pydantic_core_schema__)),
    )

    def made_of(validator, message):
        try:  # Compare as text, because the order of a call's fields can affect the prompt.
            return repr(laid_open(validator.validate_python({"messages": [deepcopy(message)]}).messages))
        except Exception as error:
            return type(error)

    for role, content, extra in product(roles, ["a", parts[:1], parts], extras):
        for message in variants({"role": role, "content": content, **extra}, random.Random(0)):
            assert made_of(validators[0], message) == made_of(validators[1], message), message
