"""Extending a turn's ids with what the template writes after its reply.

That is right only while a new message adds to the end of the prompt. Some templates put a late
instruction at the top, where the ids cannot take it in. Others move the system message or the tools
down to the last question, where each turn would add another copy. Then there is nothing to extend.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from turnstile.history import closers
from turnstile.history.guide import Stretch, stretches, tagged_reply
from turnstile.history.messages import Message, text_of
from turnstile.history.template import TAG, Template

if TYPE_CHECKING:  # A profile is checked by running this module on it.
    from turnstile.history.profile import Profile

# Tokenized in front of a text that continues another, so that SentencePiece adds no opening space.
# No vocabulary merges a snowman with what follows it.
_ANCHOR = "\N{SNOWMAN}"


async def text_after(
    template: Template, messages: Sequence[Message], reply: range, profile: Profile, last_token: int | None
) -> str | None:
    """What the prompt holds after `reply`, from the point at which the model left off.

    None if that cannot be found, or if it is not exactly the new messages.
    """
    if template.continues and reply.stop == len(messages):
        return ""
    earlier, later = messages[: reply.start], messages[reply.stop :]
    for stand_in in _stand_ins(messages[reply.start : reply.stop]):
        edited = [*earlier, stand_in, *later]
        gap = _gap_after(reply.start, edited, await stretches(template, edited) or ())
        written = None if gap is None else _written_by_the_model(gap, stand_in, profile, last_token)
        if written is None:
            continue
        edited[reply.start] = tagged_reply(stand_in, TAG)
        text = await closers.render(template, edited, profile, profile.closer) or ""
        _, found, after = text.rpartition(TAG)
        if profile.moved_tools is not None and profile.moved_tools in after:
            return None
        if found and after.startswith(written):
            return after.removeprefix(written)
        if found and not stand_in.get("tool_calls"):
            return after  # The operator's closer has taken the place of the template's.
    return None


def _stand_ins(reply: Sequence[Message]) -> list[Message]:
    """Replies to render in place of one whose ids are known. The first that serves is used.

    They have no content, not even "": a template may write that after the calls' results.
    """
    plain = {"role": "assistant", "content": None}
    for message in reply:
        if message.get("reasoning") is not None:  # Some templates refuse a reply that has none.
            plain["reasoning"] = message["reasoning"]
    calls = [call for message in reply for call in message.get("tool_calls") or ()]
    return [{**plain, "tool_calls": calls}, plain] if calls else [plain]


def _gap_after(reply: int, messages: Sequence[Message], guide: Sequence[Stretch]) -> str | None:
    """The text between a reply and the next message, if the later messages and no others follow it."""
    order = [stretch.message for stretch in guide]
    if reply not in order:
        return None
    end = len(order) - order[::-1].index(reply)
    later = set(range(reply + 1, len(messages)))
    # A template with no place for calls leaves out a reply that has nothing else.
    needed = {at for at in later if messages[at].get("role") != "assistant" or text_of(messages[at])}
    in_place = later.isdisjoint(order[:end]) and needed <= set(order[end:]) <= later
    return guide[end - 1].text if in_place else None


def _written_by_the_model(
    gap: str, stand_in: Message, profile: Profile, last_token: int | None
) -> str | None:
    """The start of `gap` that the reply's ids stand for already. None if the reply has no clear end."""
    if stand_in.get("tool_calls"):
        ends = [marker.text for marker in profile.end_of_turn] + [profile.layout.terminator]
        places = [gap.find(end) for end in ends if end and end in gap]
        return gap[: min(places)] if places else None
    for marker in profile.end_of_turn:
        # A model that reached a marker of the closer has written the part before it in its own way.
        if last_token is not None and marker.id == last_token and marker.text in profile.closer:
            return gap[: max(gap.find(marker.text), 0)]
    return ""


async def extend(template: Template, ids: list[int], text: str, profile: Profile) -> list[int]:
    """`ids`, and then those of `text`."""
    layout, closing = profile.layout, text.lstrip()
    lead = profile.closer.lstrip().partition(layout.terminator)[0] if layout.terminator else ""
    if lead.startswith(layout.markers) and closing.startswith(lead):
        # A reply that was cut between the markers of its closer holds the first of them already.
        leading = await encode_continuation(template, lead)
        for held in range(len(leading), 0, -1):
            if ids[-held:] == leading[:held]:
                return ids + (await encode_continuation(template, closing))[held:]
    return ids + await encode_continuation(template, text)


async def encode_continuation(template: Template, text: str) -> list[int]:
    anchor, ids = await template.encode(_ANCHOR), await template.encode(_ANCHOR + text)
    return ids[len(anchor) :] if ids[: len(anchor)] == anchor else await template.encode(text)
