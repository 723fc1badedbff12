"""Rendering a transcript with something other than the template's own closer after each reply."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from turnstile.history.guide import stretches
from turnstile.history.messages import Message, with_markup
from turnstile.history.policy import StopWords
from turnstile.history.template import TAG, Template

if TYPE_CHECKING:  # A profile is checked by running this module on it.
    from turnstile.history.profile import Profile

_SEAM = TAG[::-1]  # The messages may hold the tag itself.


def closer_under(stop_words: StopWords, profile: Profile) -> str:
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
    # After a tool call only the terminator may be the same, so match no more than what changes.
    before, _, after = written.rpartition(terminator)
    if closer.startswith(before) and closer[len(before) :].endswith(after):
        written, closer = terminator, closer[len(before) :].removesuffix(after)
    return await _replace_after(template, messages, closed, written, closer)


async def _append(
    template: Template, messages: Sequence[Message], replies: Sequence[int], old: str, new: str
) -> str | None:
    """Put `new` in the replies themselves, where `old` is mere white space and too common to look for."""
    edited = list(messages)
    for index in replies:
        edited[index] = with_markup(messages[index], new + _SEAM)
    text = await template.render(edited)
    return text and text.replace(_SEAM + old, "").replace(_SEAM, "")


async def _replace_after(
    template: Template, messages: Sequence[Message], replies: Sequence[int], old: str, new: str
) -> str | None:
    """Replace the `old` that closes each of `replies`, and none that closes any other message.

    The guide holds `old` as often as the real rendering does, so it tells them apart by their count.
    """
    text, guide = await template.render(messages), await stretches(template, messages)
    if text is None or guide is None:
        return None
    counts = [0, *accumulate(stretch.text.count(old) for stretch in guide)]
    if counts[-1] != text.count(old):
        return None
    last_stretch = {stretch.message: at for at, stretch in enumerate(guide)}
    chosen = set()
    for index in replies:
        if (at := last_stretch.get(index)) is None:
            continue  # The template leaves this reply out.
        if old in guide[at].text:
            chosen.add(counts[at])
        elif _must_be_closed(messages, index):
            return None
    first, *rest = text.split(old)
    return first + "".join((new if ordinal in chosen else old) + piece for ordinal, piece in enumerate(rest))


def _must_be_closed(messages: Sequence[Message], index: int) -> bool:
    """A reply of calls may have a closer of its own, and one that no question follows may have none."""
    following = [message.get("role") for message in messages[index + 1 : index + 2]]
    return following == ["user"] and not messages[index].get("tool_calls")
