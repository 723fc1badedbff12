"""Reading and editing chat messages in OpenAI's shape. No function here changes its argument."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

_TEXT_PARTS = frozenset({"text", "input_text", "output_text"})
_WORDED_PARTS = _TEXT_PARTS | {"refusal", "thinking", "tool_reference"}


def parts_of(message: Message) -> list[Mapping[str, Any]]:
    """The content as a list of typed parts, however it was written."""
    content = message.get("content")
    parts = [content] if isinstance(content, str) else content or ()
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def is_text(part: Mapping[str, Any]) -> bool:
    return part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in parts_of(message) if is_text(part))


def has_media(messages: Sequence[Message]) -> bool:
    return any(
        not (is_text(part) or part.get("type") in _WORDED_PARTS)
        for message in messages
        if not isinstance(message.get("content"), str)
        for part in parts_of(message)
    )


def ending_of(message: Message) -> str:
    """The text that the content ends with: all of a string, or the last part if that is text."""
    parts = parts_of(message)
    return str(parts[-1]["text"]) if parts and is_text(parts[-1]) else ""


def with_ending(message: Message, text: str) -> Message:
    """The message with `text` in place of `ending_of(message)`."""
    if not isinstance(message.get("content"), list):
        return {**message, "content": text}
    parts = parts_of(message)
    last = parts.pop() if parts and is_text(parts[-1]) else {"type": "text"}
    return {**message, "content": [*parts, {**last, "text": text}]}


def replies_in(messages: Sequence[Message]) -> Iterator[range]:
    """Where each reply stands. One reply can be several assistant messages in a row."""
    start = 0
    for index, message in enumerate([*messages, {}]):
        if message.get("role") != "assistant":
            if start < index:
                yield range(start, index)
            start = index + 1
