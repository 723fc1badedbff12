"""Half a surrogate pair in a tool call, with which no reply can be sent.

A model can write only the half's JSON escape. vLLM's parsers turn that into the half itself.
"""

from pydantic import BaseModel

from turnstile.escaping.chats import with_strings


def restore_escapes(call: BaseModel) -> None:
    """Put back in `call` what the model wrote."""
    for field, value in call:
        if (restored := with_strings(value, _escaped)) != value:
            setattr(call, field, restored)


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
