"""Reading and editing chat messages in OpenAI's shape. No function here changes its argument."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from uuid import uuid4

Message = Mapping[str, Any]

INSTRUCTIONS = ("system", "developer")
"""The roles of instructions, which belong to no turn."""

_OWN_LENGTH = uuid4().hex
"""The key under which `with_markup` records the length of a reply's own text. No caller can guess it."""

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


def reasoning_of(message: Message) -> str:
    """The reasoning that came with a reply, in either of its fields or as parts of its content."""
    if isinstance(reasoning := message.get("reasoning") or message.get("reasoning_content"), str):
        return reasoning
    return "".join(str(part.get("thinking") or "") for part in parts_of(message))


def has_media(messages: Sequence[Message]) -> bool:
    return any(
        not (is_text(part) or part.get("type") in _WORDED_PARTS)
        for message in messages
        if not isinstance(message.get("content"), str)
        for part in parts_of(message)
    )


def ending_of(message: Message) -> str:
    """The text that the content ends with: all of a string, or the last part if that is text."""
    if isinstance(content := message.get("content"), str):
        return content
    parts = parts_of(message)
    return str(parts[-1]["text"]) if parts and is_text(parts[-1]) else ""


def with_ending(message: Message, text: str) -> Message:
    """The message with `text` in place of `ending_of(message)`."""
    if not isinstance(message.get("content"), list):
        return {**message, "content": text}
    parts = parts_of(message)
    last = parts.pop() if parts and is_text(parts[-1]) else {"type": "text"}
    return {**message, "content": [*parts, {**last, "text": text}]}


def with_markup(message: Message, text: str) -> Message:
    """The reply with `text` appended as *markup*: like the template's own text, it is never escaped."""
    ending = ending_of(message)
    return {_OWN_LENGTH: len(ending), **with_ending(message, ending + text)}


def without_markup(message: Message) -> tuple[Message, str]:
    """The reply as it was before `with_markup`, and all that has been added to it since."""
    if (length := message.get(_OWN_LENGTH)) is None:
        return message, ""
    ending = ending_of(message)
    return with_ending(message, ending[:length]), ending[length:]


def with_opening(message: Message, text: str) -> Message:
    """The message with `text` in front of its content."""
    content = message.get("content")
    if not isinstance(content, list):
        return {**message, "content": text + (content or "")}
    parts = parts_of(message)
    first = parts.pop(0) if parts and is_text(parts[0]) else {"type": "text", "text": ""}
    return {**message, "content": [{**first, "text": text + first["text"]}, *parts]}


def joined(first: Message, second: Message) -> Message:
    """`first`, followed by the content of `second` after a blank line."""
    if not isinstance(first.get("content"), list) and not isinstance(second.get("content"), list):
        return {**first, "content": f"{text_of(first)}\n\n{text_of(second)}"}
    # Two adjacent texts are merged into one part, because templates differ in what they put between parts.
    head, tail = parts_of(first), parts_of(second)
    if head and tail and is_text(head[-1]) and is_text(tail[0]):
        tail = parts_of(with_opening({"content": tail}, head.pop()["text"] + "\n\n"))
    return {**first, "content": [*head, *tail]}


def replies_in(messages: Sequence[Message]) -> Iterator[range]:
    """Where each reply stands. One reply can be several assistant messages in a row."""
    start = 0
    for index, message in enumerate([*messages, {}]):
        if message.get("role") != "assistant":
            if start < index:
                yield range(start, index)
            start = index + 1
