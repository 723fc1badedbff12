"""Speeding up vLLM's validation of a request, which blocks every stream while it runs.

pydantic reports an error for each bad entry of a list, under each type that the entry might have had. That is
half a million errors for one message with 8,192 bad parts. vLLM shows only ten, so we stop at the first bad
entry.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

from turnstile_vllm.speedups.unions import Schema, chosen_by, members_of, values_of

_WIDE_UNION = 24
_ROLES = 4


def apply(app: FastAPI) -> None:
    for route in app.routes:
        for adapter in _adapters_of(route) if isinstance(route, APIRoute) else ():
            adapter.validator = SchemaValidator(quickened(adapter.core_schema))


def _adapters_of(route: APIRoute) -> Iterator[TypeAdapter[Any]]:
    # FastAPI has no public way to reach the validator of an existing route.
    yield from filter(None, (getattr(field, "_type_adapter", None) for field in route.dependant.body_params))
    if route.path == "/invocations":
        yield from _enclosed(route.endpoint)


def _enclosed(function: Callable[..., Any]) -> Iterator[TypeAdapter[Any]]:
    """`/invocations` validates by hand, and keeps its adapters in a closure under several decorators."""
    for name, value in inspect.getclosurevars(function).nonlocals.items():
        if name == "INVOCATION_VALIDATORS":
            yield from (adapter for adapter, *_ in value)
        elif inspect.isfunction(value):
            yield from _enclosed(value)


def quickened(schema: Schema) -> Schema:
    if type(schema) in (list, tuple):
        return type(schema)(map(quickened, schema))
    if type(schema) is not dict:
        return schema
    if len(members := members_of(schema)) >= _WIDE_UNION:
        return chosen_by("type", quickened(members))
    if sum(bool(values_of("role", member)) for member in members) >= _ROLES:
        return chosen_by("role", quickened(members))
    copy = {key: quickened(value) for key, value in schema.items()}
    has_entries = {"items_schema": "list", "values_schema": "dict"}
    is_collection = any(key in schema and schema["type"] == kind for key, kind in has_entries.items())
    return copy | {"fail_fast": True} if is_collection else copy
