"""Recognising a reply when its client resends it, with no session id.

A reply's key is a hash of everything that the client saw up to its end. It leaves out what clients
are free to change or lose: reasoning, the ids of tool calls, the spacing of their JSON, and how a
reply is split into parts and messages.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from turnstile.history.messages import Message, parts_of, replies_in, text_of


def reply_keys(scope: str, messages: Sequence[Message]) -> dict[str, range]:
    """The key of each reply, in order, and where it stands. `scope` names the owner and the model."""
    digest = hashlib.sha256(_line(scope))
    keys, done = {}, 0
    for reply in replies_in(messages):
        for message in messages[done : reply.start]:
            parts = [part.get("text", part) for part in parts_of(message)]
            # A tool's name is part of the call, and only some clients repeat it in the result.
            name = None if message.get("role") == "tool" else message.get("name")
            digest.update(_line([message.get("role"), name, parts, message.get("tools")]))
        digest.update(_line(_visible(messages[reply.start : reply.stop])))
        keys[digest.hexdigest()] = reply
        done = reply.stop
    return keys


def loose_keys(scope: str, messages: Sequence[Message]) -> list[str]:
    """A key for each reply that covers the replies up to it, and no other message.

    Unlike `reply_keys`, these stay the same if the instructions change, as they do when they hold the time.
    """
    digest, keys = hashlib.sha256(_line(["loose", scope])), []
    for reply in replies_in(messages):
        digest.update(_line(_visible(messages[reply.start : reply.stop])))
        keys.append(digest.hexdigest())
    return keys


def _visible(reply: Iterable[Message]) -> list[object]:
    text, calls = "", []
    for message in reply:
        text += text_of(message)
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            calls.append([function.get("name"), _parsed(function.get("arguments"))])
    # The blank lines around a tool call survive some APIs' parsers and not others.
    return [text.strip() if calls else text, calls]


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (TypeError, ValueError, RecursionError):
        return arguments


def _line(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode() + b"\n"
