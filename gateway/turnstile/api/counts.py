"""Limits on how many things a body holds.

vLLM validates every entry without letting another request run.
"""

from collections.abc import Mapping
from typing import Any

from turnstile.errors import Refusal
from turnstile.settings import Settings

_PARTS_A_MESSAGE = 2


def check_messages(body: Mapping[str, Any], field: str, settings: Settings) -> None:
    messages = body.get(field)
    if not isinstance(messages, list):
        return
    _check(
        field,
        len(messages),
        settings.max_input_items if field == "input" else settings.max_messages,
        "entries",
    )
    if all(isinstance(chat, list) for chat in messages):  # A batch.
        _check(field, sum(map(len, messages)), settings.max_messages, "entries")
        messages = [message for chat in messages for message in chat]
    values = (value for message in messages if isinstance(message, dict) for value in message.values())
    parts = sum(len(value) for value in values if isinstance(value, list))
    _check(field, parts, _PARTS_A_MESSAGE * settings.max_messages, "parts and tool calls")


def check_counts(body: Mapping[str, Any], n: int, settings: Settings) -> int:
    """For a request to generate. Returns how many replies it asks for."""
    prompts = 1
    for field, value in body.items():
        if not isinstance(value, list | dict) or not value:
            continue
        if field in ("messages", "input"):
            check_messages(body, field, settings)
        elif field == "tools":
            _check(field, len(value), settings.max_tools, "entries")
        elif not (field in ("prompt", "allowed_token_ids") and set(map(type, value)) == {int}):
            _check(field, len(value), settings.max_messages, "entries")
        if isinstance(value, list) and (field, type(value[0])) in (
            ("prompt", str),
            ("prompt", list),
            ("messages", list),
        ):
            prompts = len(value)
    if prompts * n > settings.max_choices:
        raise Refusal(
            f"`n` times the number of prompts is past this server's limit of {settings.max_choices}.", "n"
        )
    return prompts * n


def _check(field: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refusal(f"`{field:.50}` has {count} {what}, and this server's limit is {limit}.", field[:50])
