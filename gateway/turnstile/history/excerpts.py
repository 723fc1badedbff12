"""Rendering only the end of a long chat, given the rendering of its start.

An *excerpt* has three parts: the chat's opening, a made-up *stand-in* (a reply or a step) in place of all the
messages that are left out, and the last few messages. We render it twice, without the new messages and with
them. The end of the second rendering then replaces the end of the first in the text that we have.

That is right unless a new message changes how a left-out message is written, or the other way round. There
are three common ways for that to happen. Every request is checked for each, and if a check fails, its whole
chat is rendered instead.

- A template may rewrite old replies, as Qwen3's removes their reasoning once a new question comes. The
  stand-in has reasoning, so under such a template it differs between the two renderings.
- A template may count messages or calls, or remember that it has seen one. For each kind of new message, the
  excerpt includes an old message of that kind. So under such a template, the first rendering does not end as
  the real text does.
- A template may look a call up by its id. So the new messages must share no id with the old ones.

A template could also compare the texts of two messages, or start to do any of this only after some number of
turns. `is_exact` tests a template for both. Its chats are only a little longer than `LARGEST_NUMBER` turns,
so its caller must make sure that the template's source holds no larger number.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from turnstile.history.messages import INSTRUCTIONS, Message
from turnstile.history.scenes import ASK, REPLY, RESULT, RULE, THOUGHT, calling, chat
from turnstile.history.template import TAG

_Render = Callable[[Sequence[Message]], Awaitable[str | None]]
"""Renders messages. Gives None if the template refuses them."""

LARGEST_NUMBER = 9

_MOST_REPEATED = 24
"""The most old messages that an excerpt may hold after its stand-in."""
_END_OF_STAND_IN = f"E{TAG[1:]}"


async def extended(text: str, messages: Sequence[Message], known: int, render: _Render) -> str | None:
    """The rendering of `messages`, given that `text` is the rendering of the first `known` of them.

    None if an excerpt cannot be used, and the whole chat must be rendered.
    """
    opening = next((at + 1 for at, message in enumerate(messages) if message.get("role") == "user"), known)
    start = _start_of_tail(messages, opening, known)
    if start is None or not _shares_no_call_id(messages, known):
        return None
    excerpt = [*messages[:opening], *_stand_in(messages[start - 1])]
    old_head, found, old_end = (await render([*excerpt, *messages[start:known]]) or "").partition(
        _END_OF_STAND_IN
    )
    if not (found and old_end and text.endswith(old_end)):
        return None
    new_head, _, new_end = (await render([*excerpt, *messages[start:]]) or "").partition(_END_OF_STAND_IN)
    if new_head != old_head or not new_end or _END_OF_STAND_IN in new_end:
        return None
    return text[: -len(old_end)] + new_end


def _kind(message: Message) -> object:
    return "call" if message.get("tool_calls") else message.get("role")


def _start_of_tail(messages: Sequence[Message], opening: int, known: int) -> int | None:
    """The index at which the excerpt's last messages begin, or None if no index will do.

    It is the latest start of a question, or of a reply after results, from which the old messages include
    every kind of message that is new.
    """
    lacking = set(map(_kind, messages[known:]))
    for start in range(known - 1, max(known - _MOST_REPEATED - 1, opening), -1):
        before, kind = map(_kind, messages[start - 1 : start + 1])
        if kind in INSTRUCTIONS:  # vLLM may move instructions to the top.
            return None
        lacking.discard(kind)
        if not lacking and (before, kind) in (("assistant", "user"), ("tool", "call"), ("tool", "assistant")):
            return start
    return None


def _shares_no_call_id(messages: Sequence[Message], known: int) -> bool:
    old, new = set(_call_ids(messages[:known])), set(_call_ids(messages[known:]))
    return old.isdisjoint(new)


def _call_ids(messages: Sequence[Message]) -> Iterator[object]:
    for message in messages:
        if "tool_call_id" in message:
            yield message["tool_call_id"]
        for call in message.get("tool_calls") or ():
            yield call.get("id")


def _stand_in(last_left_out: Message) -> list[Message]:
    """The stand-in ends in the role of `last_left_out`, so that the template closes both in the same way."""
    return _step(0, _END_OF_STAND_IN) if last_left_out.get("role") == "tool" else [_reply(_END_OF_STAND_IN)]


def _reply(text: str) -> Message:
    return {"role": "assistant", "reasoning": THOUGHT, "content": f"<think>{THOUGHT}</think>{text}"}


def _step(number: int, text: str) -> list[Message]:
    turn, id_ = calling(1, None), f"call{number:05}"
    (call,), (result,) = turn.reply["tool_calls"], turn.results
    reply = {**turn.reply, "reasoning": THOUGHT, "tool_calls": [{**call, "id": id_}]}
    return [reply, {**result, "tool_call_id": id_, "content": text}]


class Shape(NamedTuple):
    """The features of a chat that can change how a template renders it from the very start."""

    instructions: tuple[str, ...]
    """The roles of the instructions that the chat opens with."""
    has_calls: bool

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Shape":
        roles = takewhile(INSTRUCTIONS.__contains__, (message.get("role", "") for message in messages))
        return cls(tuple(dict.fromkeys(roles)), any(message.get("tool_calls") for message in messages))


async def is_exact(render: _Render, shape: Shape) -> bool:
    """Whether excerpts give the same text as a whole rendering, at every turn of test chats of this shape."""
    numbers = range(1, LARGEST_NUMBER + 5)
    # The texts repeat on purpose: Mistral's templates treat any question that equals the last one as the
    # last.
    turns = [[_reply(f"{REPLY}{number % 5}"), *chat(f"{ASK}{number % 5}")] for number in numbers]
    steps = [_step(number, f"{RESULT}{number % 5}") for number in numbers]
    opening = [*({"role": role, "content": RULE} for role in shape.instructions), *chat(ASK)]
    for scene in ([*steps, *turns], [*turns, *steps]) if shape.has_calls else (turns,):
        messages, text, compared = opening, await render(opening), set[object]()
        for part in scene:
            known, messages = len(messages), [*messages, *part]
            got = text and await extended(text, messages, known, render)
            text = await render(messages)
            if got and got != text:
                return False
            compared.add(got and _kind(part[-1]))
        # If no excerpt could be compared for some kind of message, as when the template refuses the chat,
        # then nothing has been proved.
        if not compared >= {_kind(part[-1]) for part in scene}:
            return False
    return True
