"""Adjusting responses and their events so that the Open Responses schema and OpenAI's SDKs accept them.

vLLM writes null for any field that it has no value for. The schema requires some of those fields to be left
out, and others to have a value.
"""

from collections.abc import Mapping
from typing import Any

_Json = Mapping[str, Any]

_NEVER_NULL = ("phase", "content", "encrypted_content", "verbosity")


def conforming_response(response: _Json) -> dict[str, Any]:
    text = response.get("text") or {}
    text_format = text.get("format") or {"type": "text"}
    if text_format["type"] == "json_schema":
        text_format = {**text_format, "strict": bool(text_format.get("strict"))}
    return {
        **response,
        "completed_at": response.get("completed_at"),
        "error": response.get("error"),
        "output": [_conforming_item(item) for item in response["output"]],
        "text": _without_nulls(text) | {"format": text_format},
        "top_logprobs": response.get("top_logprobs") or 0,
    }


def _conforming_item(item: _Json) -> dict[str, Any]:
    item = _without_nulls(item)
    if "content" in item:
        item["content"] = [_conforming_part(part) for part in item["content"]]
    return item


def conforming_event(event: _Json) -> dict[str, Any]:
    holds = {"response": conforming_response, "item": _conforming_item, "part": _conforming_part}
    event = {name: holds[name](value) if name in holds else value for name, value in event.items()}
    return event | ({"logprobs": _with_bytes(event["logprobs"])} if event.get("logprobs") else {})


def _conforming_part(part: _Json) -> _Json:
    return {**part, "logprobs": part.get("logprobs") or []} if part["type"] == "output_text" else part


def _with_bytes(logprobs: list[_Json]) -> list[_Json]:
    """Add `bytes` to each logprob. vLLM includes it in a content part, but not in a delta."""
    return [
        {"bytes": list(one["token"].encode(errors="replace")), **one}
        | ({"top_logprobs": _with_bytes(one["top_logprobs"] or [])} if "top_logprobs" in one else {})
        for one in logprobs
    ]


def _without_nulls(fields: _Json) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None or name not in _NEVER_NULL}
