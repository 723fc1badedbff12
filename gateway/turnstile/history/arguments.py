"""The arguments of tool calls, which vLLM parses for the template.

It gives the template `{}` for arguments that are no JSON object, but fails on some that are. A model can
write those, and then every later turn of its conversation would fail:

    the escape of half a surrogate pair    becomes U+FFFD, since no tokenizer reads the half
    JSON past what Python safely parses    is given whole as a text: over 200 levels, or 4,300 digits
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from turnstile.history.messages import Message

_HIGH, _LOW = "u(?i:d[89ab][0-9a-f]{2})", "u(?i:d[c-f][0-9a-f]{2})"
# An escaped backslash and a whole pair are matched too, so that no part of them is taken for a half.
_HALF = re.compile(rf"\\(?:(\\|{_HIGH}\\{_LOW})|{_HIGH}|{_LOW})")
_PAST_A_LIMIT = ("recursion limit exceeded", "number out of range")


def with_parsable_arguments(messages: Sequence[Message]) -> list[Message]:
    return [
        {**message, "tool_calls": list(map(_call, message["tool_calls"]))}
        if isinstance(message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def _call(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            return {**call, "function": {**function, "arguments": _parsable(arguments)}}
    return call


def _parsable(arguments: str) -> str:
    whole = _HALF.sub(lambda found: found[0] if found[1] else "\N{REPLACEMENT CHARACTER}", arguments)
    try:
        from_json(whole)  # Unlike Python's parser, it stops at a depth that does not depend on the stack.
    except ValueError as error:
        past_a_limit = str(error).startswith(_PAST_A_LIMIT)
        return json.dumps({"arguments": arguments}) if past_a_limit else arguments
    return whole
