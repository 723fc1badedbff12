"""Rendering a transcript with something other than the template's own closer after each reply."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from turnstile.history.guide import sections
from turnstile.history.messages import Message, with_markup
from turnstile.history.policy import StopWords
from turnstile.history.template import TAG, Template

if TYPE_CHECKING:  # `profile` imports this module to run its checks.
    from turnstile.history.profile import Profile

_END_OF_CLOSER = TAG[::-1]
"""Marks the end of a closer that we put in a reply. `TAG` will not do, as the messages may hold it."""


def closer_under(stop_words: StopWords, profile: Profile) -> str:
    """The text that history holds after each reply under this policy."""
    closer = profile.closer
    if stop_words is StopWords.DROP:
        for terminator in (profile.layout.terminator, *(marker.text for marker in profile.end_of_turn)):
            closer = closer.replace(terminator, "")
    return closer


async def render(
    template: Template, messages: Sequence[Message], profile: Profile, closer: str
) -> str | None:
    """The prompt with `closer` after each closed reply; None if the template does not allow it."""
    written = profile.layout.closer
    if closer == written:
        return await template.render(messages)
    closed = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
    if template.continues and closed[-1:] == [len(messages) - 1]:
        closed.pop()
    terminator = profile.layout.terminator
    if not terminator:
        return await _append(template, messages, closed, written, closer)
    # After a tool call, the template may write the terminator without the rest of the usual closer. So if
    # only the terminator has to change, search for it alone.
    before, _, after = written.rpartition(terminator)
    if closer.startswith(before) and closer[len(before) :].endswith(after):
        written, closer = terminator, closer[len(before) :].removesuffix(after)
    return await _replace_after(template, messages, closed, written, closer)


async def _append(
    template: Template, messages: Sequence[Message], replies: Sequence[int], old: str, new: str
) -> str | None:
    """Append `new` to each of `replies` before rendering, and remove the `old` that follows it.

    This is for a closer with no terminator. Such an `old` is usually white space, which is too common to
    search for.
    """
    edited = list(messages)
    for index in replies:
        edited[index] = with_markup(messages[index], new + _END_OF_CLOSER)
    text = await template.render(edited)
    return text and text.replace(_END_OF_CLOSER + old, "").replace(_END_OF_CLOSER, "")


async def _replace_after(
    template: Template, messages: Sequence[Message], replies: Sequence[int], old: str, new: str
) -> str | None:
    """Replace the `old` that closes each of `replies`, and none that closes any other message.

    The tagged rendering from `guide` shows which message each occurrence of `old` belongs to. The real
    rendering has the same occurrences in the same order, so we find the right ones by counting.
    """
    text, guide = await template.render(messages), await sections(template, messages)
    if text is None or guide is None:
        return None
    counts = [0, *accumulate(section.text.count(old) for section in guide)]
    if counts[-1] != text.count(old):
        return None
    last_section = {section.message: at for at, section in enumerate(guide)}
    chosen = set()
    for index in replies:
        if (at := last_section.get(index)) is None:
            continue  # The template leaves this reply out.
        if old in guide[at].text:
            chosen.add(counts[at])
        elif _must_be_closed(messages, index):
            return None
    first, *rest = text.split(old)
    return first + "".join((new if ordinal in chosen else old) + piece for ordinal, piece in enumerate(rest))


def _must_be_closed(messages: Sequence[Message], index: int) -> bool:
    """Whether the reply at `index` must be followed by the usual closer.

    A reply with tool calls may have a different closer, and a reply that no question follows may have none.
    """
    following = [message.get("role") for message in messages[index + 1 : index + 2]]
    return following == ["user"] and not messages[index].get("tool_calls")
