"""Making vLLM's validated messages safe to read."""

from collections.abc import Iterable
from typing import Any

from turnstile.history.messages import Message


def readable(messages: Iterable[Any]) -> list[Message]:
    """`messages`, with lists as their content where pydantic left iterators, which can be read only once."""
    return [
        {**message, "content": list(message["content"])}
        if hasattr(message.get("content"), "__next__")
        else message
        for message in messages
    ]
