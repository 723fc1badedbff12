"""Building a `sampled` prompt: an earlier turn's ids, and then what the template writes after its reply.

That is right only if new messages change nothing but the end of the prompt. Two kinds of template break this
rule, and then the ids cannot be extended:

- Some move a late instruction to the top of the prompt, where the stored ids do not have it.
- Others move the system message, the tools or the documents down to the last question. The stored ids hold
  them already, so each turn would add another copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from turnstile.history import closers
from turnstile.history.guide import Section, sections, tagged_reply
from turnstile.history.markers import has_prose
from turnstile.history.messages import INSTRUCTIONS, Message, text_of
from turnstile.history.scenes import ASK, ASK_2, ASK_3, REPLY, REPLY_2, RULE, Rendering, chat, shared_start
from turnstile.history.template import TAG, Template

if TYPE_CHECKING:  # `profile` imports this module to run its checks.
    from turnstile.history.profile import Profile

# Tokenized in front of a text that continues another, so that SentencePiece adds no opening space.
# No vocabulary merges a snowman with what follows it.
_ANCHOR = "\N{SNOWMAN}"


async def text_after(
    template: Template, messages: Sequence[Message], reply: range, profile: Profile, last_token: int | None
) -> str | None:
    """What the prompt holds after `reply`, from the point at which the model left off.

    None if that point cannot be found, or if what follows it is not exactly the new messages.
    """
    if template.continues and reply.stop == len(messages):
        return ""
    earlier, later = messages[: reply.start], messages[reply.stop :]
    for stand_in in _stand_ins(messages[reply.start : reply.stop]):
        edited = [*earlier, stand_in, *later]
        gap = _gap_after(reply.start, edited, await sections(template, edited) or ())
        written = None if gap is None else _written_by_the_model(gap, stand_in, profile, last_token)
        if written is None:
            continue
        edited[reply.start] = tagged_reply(stand_in, TAG)
        text = await closers.render(template, edited, profile, profile.closer) or ""
        _, found, after = text.rpartition(TAG)
        if any(moved in after for moved in await _moving_texts(template, messages, stand_in, profile)):
            return None
        if found and after.startswith(written):
            return after.removeprefix(written)
        if found and not stand_in.get("tool_calls"):
            return after  # The operator's closer has taken the place of the template's.
    return None


async def _moving_texts(
    template: Template, messages: Sequence[Message], reply: Message, profile: Profile
) -> list[str]:
    """What the template writes around the last question and around no other, such as tools or documents."""
    instruction = [{**first, "content": RULE} for first in messages[:1] if first.get("role") in INSTRUCTIONS]
    fields = {"reasoning": "Hm."} if "reasoning" in reply else {}
    scene = [
        {**fields, **message} if message["role"] == "assistant" else message
        for message in chat(ASK, REPLY, ASK_2, REPLY_2, ASK_3)
    ]
    rendering = Rendering(await template.render([*instruction, *scene]) or "")
    added = (
        _added(rendering.before(ASK_2), rendering.before(ASK_3)),
        _added(profile.layout.prompt, rendering.after(ASK_3)),
    )
    return list(filter(has_prose, added))


def _added(old: str, new: str) -> str:
    """`new`, without the start and the end that it shares with `old`."""
    start = len(shared_start(old, new))
    end = len(shared_start(old[start:][::-1], new[start:][::-1]))
    return new[start : len(new) - end]


def _stand_ins(reply: Sequence[Message]) -> list[Message]:
    """Replies to render in place of one whose ids are known. The caller uses the first that works.

    Their content is None and not "", because a template may write even an empty content after the results of
    the calls.
    """
    plain = {"role": "assistant", "content": None}
    for message in reply:
        if message.get("reasoning") is not None:  # Some templates refuse a reply that has none.
            plain["reasoning"] = message["reasoning"]
    calls = [call for message in reply for call in message.get("tool_calls") or ()]
    return [{**plain, "tool_calls": calls}, plain] if calls else [plain]


def _gap_after(reply: int, messages: Sequence[Message], guide: Sequence[Section]) -> str | None:
    """The text between a reply and the next message.

    None unless the template writes all the later messages after the reply, and no earlier one.
    """
    order = [section.message for section in guide]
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
    """The start of `gap` that the reply's ids already cover. None if the end of the reply is unclear."""
    if stand_in.get("tool_calls"):
        ends = [marker.text for marker in profile.end_of_turn] + [profile.layout.terminator]
        places = [gap.find(end) for end in ends if end and end in gap]
        return gap[: min(places)] if places else None
    for marker in profile.end_of_turn:
        # If the model ended on a marker of the closer, it has already written its own version of whatever
        # comes before that marker.
        if last_token is not None and marker.id == last_token and marker.text in profile.closer:
            return gap[: max(gap.find(marker.text), 0)]
    return ""


async def extend(template: Template, ids: list[int], text: str, profile: Profile) -> list[int]:
    """`ids`, followed by the ids of `text`. Any part of the closer that `ids` end in is not repeated."""
    layout, closing = profile.layout, text.lstrip()
    lead = profile.closer.lstrip() if layout.terminator else ""
    # `lead` is as much of the closer as the reply's ids can hold. They hold the terminator only if it is a
    # false stop, because otherwise it would have ended the turn.
    if lead and layout.terminator not in layout.false_stops:
        lead = lead.partition(layout.terminator)[0]
    if lead.startswith(layout.markers) and closing.startswith(lead):
        # A reply that ended partway through its closer already holds the start of that closer.
        leading = await encode_continuation(template, lead)
        for held in range(len(leading), 0, -1):
            if ids[-held:] == leading[:held]:
                return ids + (await encode_continuation(template, closing))[held:]
    return ids + await encode_continuation(template, text)


async def encode_continuation(template: Template, text: str) -> list[int]:
    """The ids of `text` where it continues another text, and so gets no opening space."""
    anchor, ids = await template.encode(_ANCHOR), await template.encode(_ANCHOR + text)
    return ids[len(anchor) :] if ids[: len(anchor)] == anchor else await template.encode(text)
