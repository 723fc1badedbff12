"""Handling a lone surrogate in a tool call. A reply that holds one cannot be encoded as UTF-8.

A model can write only the surrogate's JSON escape, but vLLM's parsers decode that to the surrogate itself.
"""

from pydantic import BaseModel

from turnstile.escaping.chats import with_strings


def restore_escapes(call: BaseModel) -> None:
    """Replace each lone surrogate in `call` with its escape, which is what the model wrote."""
    for field, value in call:
        if (restored := with_strings(value, _escaped)) != value:
            setattr(call, field, restored)


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
