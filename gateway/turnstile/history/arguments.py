"""Making the arguments of tool calls safe for vLLM, which parses them before it renders the template.

If the arguments are not a JSON object, vLLM gives the template `{}`. But it fails on two kinds of arguments
that are JSON objects. A model can write both kinds, and then every later turn of its conversation would fail.
So we change them first:

    an escape for half of a surrogate pair    becomes U+FFFD, because no tokenizer can read it
    JSON that Python cannot safely parse      is passed whole, as one string

The second kind is JSON that is nested over 200 levels deep, or has a number of over 4,300 digits.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from turnstile.history.messages import Message

_HIGH, _LOW = "u(?i:d[89ab][0-9a-f]{2})", "u(?i:d[c-f][0-9a-f]{2})"
# The pattern also matches an escaped backslash and a whole pair, so that no part of either is mistaken for
# half of a pair.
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
        # Unlike Python's parser, this one has a depth limit that does not depend on how deep the call stack
        # is.
        from_json(whole)
    except ValueError as error:
        past_a_limit = str(error).startswith(_PAST_A_LIMIT)
        return json.dumps({"arguments": arguments}) if past_a_limit else arguments
    return whole
