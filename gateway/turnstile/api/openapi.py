"""Showing our request fields in vLLM's OpenAPI document."""

from typing import Any

from fastapi import FastAPI

from turnstile.api.fields import Fields
from turnstile.apis import APIS


def document_fields(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        ours = Fields.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas = document["components"]["schemas"]
        schemas |= ours["$defs"]
        for path, api in APIS.items():
            if path in document["paths"] and api.row.generates:
                body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
                schemas[body["$ref"].rpartition("/")[2]]["properties"] |= {
                    name: schema for name, schema in ours["properties"].items() if name not in api.row.lacks
                }
        return document

    app.openapi = openapi  # type: ignore[method-assign]  # FastAPI's documented way to extend it.
