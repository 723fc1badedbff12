"""Limits on how many messages, tools and other entries a request's body holds.

vLLM validates, parses or tokenizes all of them without letting another request run, so a body with very many
would stall the server.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from turnstile.api.sizes import NOTHING, sizes
from turnstile.errors import Refusal
from turnstile.settings import Settings

_SLICE = 2**16
_MAX_FIELDS = 1024
_PARTS_PER_MESSAGE = 2
_MAX_BAD_WORD_CHARACTERS = 32768
_MAX_OTHER_ENTRIES = 2**19
"""Enough for a `logit_bias` on every token of the largest vocabularies."""


def values_in(text: str) -> int:
    """The number of values in a JSON text, as `max_json_values` counts them."""
    return max((size.values for size in sizes(text.encode(errors="replace"), _SLICE)), default=0)


def check_fields(body: Mapping[str, Any]) -> None:
    if len(body) > _MAX_FIELDS:
        raise Refusal(f"The request body has {len(body)} fields, and this server's limit is {_MAX_FIELDS}.")


def check_messages(body: Mapping[str, Any], field: str, settings: Settings) -> None:
    messages = body.get(field)
    if not isinstance(messages, list):
        return
    limit = settings.max_messages
    _check(field, len(messages), limit, "entries")
    if all(isinstance(chat, list) for chat in messages):  # A batch.
        _check(field, sum(map(len, messages)), limit, "entries")
        messages = [message for chat in messages for message in chat]
    limit = _PARTS_PER_MESSAGE * settings.max_messages
    parts = _within(messages)
    _check(field, len(parts), limit, "parts and tool calls")
    _check(field, len(_within(parts)), limit, "entries inside its parts")
    calls = [*messages, *(part.get("function") for part in parts if isinstance(part, dict))]
    _check_arguments(field, calls, settings)


def check_counts(body: Mapping[str, Any], n: int, settings: Settings) -> int:
    """Check the lists of a request that has a prompt, and return how many replies it asks for."""
    prompts = 1
    for field, value in body.items():
        if not isinstance(value, list | dict) or not value:
            continue
        if field in ("messages", "input"):
            check_messages(body, field, settings)
        elif field == "tools":
            _check(field, len(value), settings.max_tools, "entries")
            grouped = _within({"tools": tool.get("tools")} for tool in value if isinstance(tool, dict))
            _check(field, len(grouped), settings.max_tools, "tools in namespaces")
        elif not (field == "prompt" and isinstance(value, list) and isinstance(value[0], int)):
            _check(field, len(value), _MAX_OTHER_ENTRIES, "entries")
        if field == "bad_words":
            characters = sum(len(word) for word in value if isinstance(word, str))
            _check(field, characters, _MAX_BAD_WORD_CHARACTERS, "characters")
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


def _within(objects: Iterable[object]) -> list[Any]:
    """The entries of every list that one of `objects` holds."""
    found = []
    for holder in objects:
        for value in holder.values() if isinstance(holder, dict) else ():
            if isinstance(value, list):
                found += value
    return found


def _check_arguments(field: str, calls: Iterable[object], settings: Settings) -> None:
    """A tool call's arguments are JSON inside a string, so measuring the body did not count them."""
    given = (call.get("arguments") for call in calls if isinstance(call, dict))
    texts = [text for text in given if isinstance(text, str)]
    if sum(map(len, texts)) <= min(settings.max_json_containers, settings.max_json_values):
        return
    total = NOTHING
    for text in texts:
        for size in sizes(text.encode(errors="replace"), _SLICE, total):
            # Depth is not checked, because arguments too deep to parse reach the template as a string.
            total = size._replace(depth=0)
            if excess := total.excess(settings):
                raise Refusal(f"`{field}` has {excess} in tool calls.", field)


def _check(field: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refusal(f"`{field:.50}` has {count} {what}, and this server's limit is {limit}.", field[:50])
