"""Rendering a transcript with something other than the template's own closer after each reply."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from turnstile.history.messages import Message, ending_of, parts_of, with_ending
from turnstile.history.policy import StopWords
from turnstile.history.profile import Profile
from turnstile.history.template import TAG, Template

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
    return await _replace_after(template, messages, closed, written, closer, profile.leftovers)


async def _append(
    template: Template, messages: Sequence[Message], replies: Sequence[int], old: str, new: str
) -> str | None:
    """Put `new` in the replies themselves, where `old` is mere white space and too common to look for."""
    edited = list(messages)
    for index in replies:
        edited[index] = with_ending(messages[index], ending_of(messages[index]) + new + _SEAM)
    text = await template.render(edited)
    return text and text.replace(_SEAM + old, "").replace(_SEAM, "")


async def _replace_after(
    template: Template,
    messages: Sequence[Message],
    replies: Sequence[int],
    old: str,
    new: str,
    ends: Sequence[str],
) -> str | None:
    """Replace the `old` that closes each of `replies`, and none that closes any other message.

    A second rendering, with a tag at the start of each following message, says which ones those
    are. Tags in the replies themselves would change how the template trims them.
    """
    tagged = list(messages)
    for index in replies:
        if index + 1 < len(messages):
            tagged[index + 1] = _tagged(messages[index + 1])
    text, guide = await template.render(messages), await template.render(tagged)
    if text is None or guide is None or text.count(old) != guide.count(old):
        return None
    limits = [tag.start() for tag in re.finditer(TAG, guide)]
    if len(messages) - 1 in replies:
        limits.append(len(guide))
    places = [found.start() for found in re.finditer(re.escape(old), guide)]
    chosen = set()
    for limit in limits:
        ordinal = bisect_left(places, limit) - 1
        # Another end in between means that this reply was closed in another way.
        if ordinal >= 0 and not any(end in guide[places[ordinal] + len(old) : limit] for end in ends):
            chosen.add(ordinal)
    first, *rest = text.split(old)
    return first + "".join((new if ordinal in chosen else old) + piece for ordinal, piece in enumerate(rest))


def _tagged(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [{"type": "text", "text": TAG}, *parts_of(message)]}
    return {**message, "content": TAG + (content or "")}
