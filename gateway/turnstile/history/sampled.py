"""Extending a turn's ids with what the template writes after its reply."""

import json
from collections.abc import Sequence

from turnstile.history import closers
from turnstile.history.messages import Message
from turnstile.history.profile import Profile
from turnstile.history.template import TAG, Template

# Tokenized in front of a text that continues another, so that SentencePiece adds no opening space.
# No vocabulary merges a snowman with what follows it.
_ANCHOR = "\N{SNOWMAN}"


async def text_after(
    template: Template, messages: Sequence[Message], reply: range, profile: Profile, last_token: int | None
) -> str | None:
    """What the prompt holds after `reply`, from the point at which the model left off."""
    if template.continues and reply.stop == len(messages):
        return ""

    async def rendered_after(stand_in: Message) -> str | None:
        edited = [*messages[: reply.start], stand_in, *messages[reply.stop :]]
        text = await closers.render(template, edited, profile, profile.closer) or ""
        return text.rpartition(TAG)[2] if TAG in text else None

    calls = [call for index in reply for call in messages[index].get("tool_calls") or ()]
    if calls:
        last = {**calls[-1], "function": {**calls[-1]["function"], "arguments": json.dumps({"tag": TAG})}}
        after = await rendered_after({"role": "assistant", "content": "", "tool_calls": [*calls[:-1], last]})
        ends = [marker.text for marker in profile.end_of_turn] + [profile.layout.terminator]
        if after and (places := [after.find(end) for end in ends if end and end in after]):
            return after[min(places) :]

    after = await rendered_after({"role": "assistant", "content": TAG})
    for marker in profile.end_of_turn:
        # A model that reached a marker of the closer has written the part before it in its own way.
        if after and last_token is not None and marker.id == last_token and marker.text in profile.closer:
            return after[max(after.find(marker.text), 0) :]
    return after


async def extend(template: Template, ids: list[int], text: str, profile: Profile) -> list[int]:
    """`ids`, and then those of `text`."""
    for marker in profile.layout.markers:
        # A reply that was cut between the markers of its closer holds the first already.
        opens = marker != profile.layout.terminator and text.lstrip().startswith(marker)
        if opens and ids[-1:] == await encode_continuation(template, marker):
            text = text.partition(marker)[2]
    return ids + await encode_continuation(template, text)


async def encode_continuation(template: Template, text: str) -> list[int]:
    anchor, ids = await template.encode(_ANCHOR), await template.encode(_ANCHOR + text)
    return ids[len(anchor) :] if ids[: len(anchor)] == anchor else await template.encode(text)
