"""Finding where a template puts each message.

We cannot search for a message's own text: it may be empty, occur twice, or be trimmed or quoted. So we render
the transcript once more, with a numbered tag in each message. That rendering is only a *guide* to the real
one, and never reaches the model.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnstile.history.messages import Message, ending_of, text_of, with_ending, with_opening
from turnstile.history.template import TAG, Template

_STEM = TAG[::-1]  # Not `TAG`, which the messages may already hold.
_NUMBERED = re.compile(rf"{_STEM}(\d+)x")


@dataclass(frozen=True, slots=True)
class Section:
    """The text of the guide from one tag up to the next."""

    message: int | None
    """The index of the message that the tag is in. None for the text before the first tag."""
    text: str


async def sections(template: Template, messages: Sequence[Message]) -> list[Section] | None:
    """The guide, split at its tags. None if the template refuses the messages.

    A reply is tagged at the end of its text and at the end of each call. Any other message is tagged at its
    start.
    """
    text = await template.render([_tagged(message, f"{_STEM}{at}x") for at, message in enumerate(messages)])
    if text is None:
        return None
    first, *rest = _NUMBERED.split(text)
    return [Section(None, first), *map(Section, map(int, rest[::2]), rest[1::2])]


def tagged_reply(reply: Message, tag: str) -> Message:
    """The reply with `tag` at the end of its text, and as the last argument of each of its calls."""
    calls = reply.get("tool_calls")
    # Some templates lay out calls differently when text comes with them, so a reply that has only calls is
    # given no text.
    if not calls or text_of(reply):
        reply = with_ending(reply, ending_of(reply) + tag)
    return {**reply, "tool_calls": [_tagged_call(call, tag) for call in calls]} if calls else reply


def _tagged(message: Message, tag: str) -> Message:
    return tagged_reply(message, tag) if message.get("role") == "assistant" else with_opening(message, tag)


def _tagged_call(call: Mapping[str, Any], tag: str) -> Mapping[str, Any]:
    function = call.get("function") or {}
    arguments = function.get("arguments")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    # vLLM treats anything but an object as no arguments. The key `zzz` stays last if the template sorts keys.
    arguments = {**(arguments if isinstance(arguments, Mapping) else {}), "zzz": tag}
    return {**call, "function": {**function, "arguments": json.dumps(arguments)}}
