"""Adapting a chat to Mistral's tokenizer, which refuses empty replies and, in old versions, long call ids."""

from collections.abc import Sequence

from turnstile.history.messages import Message

_ID_LENGTH = 9
_TAKES_ANY_ID = 13
"""The first version of the tokenizer that accepts a call id of any length."""


def for_mistral(messages: Sequence[Message], version: int) -> list[Message]:
    """The last message is kept even if it is empty, because the request may continue it."""
    said = [message for message in messages[:-1] if not _is_empty_reply(message)]
    said += messages[-1:]
    return said if version >= _TAKES_ANY_ID else list(map(_with_short_ids, said))


def _is_empty_reply(message: Message) -> bool:
    return message.get("role") == "assistant" and not any(
        map(message.get, ("content", "reasoning", "tool_calls"))
    )


def _with_short_ids(message: Message) -> Message:
    """Shorten the ids of calls. vLLM does the same on chat completions, but not on responses."""
    match message:
        case {"role": "assistant", "tool_calls": [*calls]}:
            return {**message, "tool_calls": [_shortened(call, "id") for call in calls]}
        case {"role": "tool"}:
            return _shortened(message, "tool_call_id")
    return message


def _shortened(holder: Message, key: str) -> Message:
    return {**holder, key: holder[key][-_ID_LENGTH:]} if holder.get(key) else holder
