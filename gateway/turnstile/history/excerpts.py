"""Rendering only the end of a long chat, given the rendering of its start.

An *excerpt* is the chat's opening, one made-up step that stands in for all the messages left out, and the
last few messages. We render it twice, without the new messages and with them. The end of the second rendering
then replaces the end of the first in the text that we have.

That is right unless a new message changes how a left-out one is written, or the other way round. Every
request is checked for both, and if a check fails, its whole chat is rendered instead.

- A template may rewrite old replies, as Qwen3's drops their thoughts at a new question. The stand-in has a
  thought, so it then differs between the two renderings.
- A template may count messages or calls, or remember that it has seen one. The excerpt has an old message of
  each kind that is new, so the first rendering then does not end as the real text does.
- A template may look a call up by its id. So the new messages must share no id with the old ones.

A template could also compare one message's text with another's, or wait for a number of turns before it does
any of this. `is_exact` tries it for both. It counts only up to `LARGEST_NUMBER`, so its caller must know
that the template holds no larger number.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from turnstile.history.messages import INSTRUCTIONS, Message
from turnstile.history.scenes import ASK, REPLY, RESULT, RULE, THOUGHT, calling, chat
from turnstile.history.template import TAG

Render = Callable[[Sequence[Message]], Awaitable[str | None]]
"""None if the template refuses."""

LARGEST_NUMBER = 9

_MOST_REPEATED = 24
"""Of the old messages, how many an excerpt may end in."""
_END_OF_STAND_IN = f"E{TAG[1:]}"


async def extended(text: str, messages: Sequence[Message], known: int, render: Render) -> str | None:
    """The rendering of `messages`, if `text` is that of the first `known`. None if it cannot be had so."""
    opening = next((at + 1 for at, message in enumerate(messages) if message.get("role") == "user"), known)
    start = _start_of_the_end(messages, opening, known)
    if start is None or not _calls_stand_alone(messages, known):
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


def _start_of_the_end(messages: Sequence[Message], opening: int, known: int) -> int | None:
    """The last place at which a step begins, and after which the old messages are of all the new kinds."""
    lacking = set(map(_kind, messages[known:]))
    for start in range(known - 1, max(known - _MOST_REPEATED - 1, opening), -1):
        before, kind = map(_kind, messages[start - 1 : start + 1])
        if kind in INSTRUCTIONS:  # vLLM may move these to the top.
            return None
        lacking.discard(kind)
        if not lacking and (before, kind) in (("assistant", "user"), ("tool", "call"), ("tool", "assistant")):
            return start
    return None


def _calls_stand_alone(messages: Sequence[Message], known: int) -> bool:
    old, new = set(_call_ids(messages[:known])), set(_call_ids(messages[known:]))
    return old.isdisjoint(new)


def _call_ids(messages: Sequence[Message]) -> Iterator[object]:
    for message in messages:
        if "tool_call_id" in message:
            yield message["tool_call_id"]
        for call in message.get("tool_calls") or ():
            yield call.get("id")


def _stand_in(last_left_out: Message) -> list[Message]:
    """It ends in a message of the same role, so that the template closes it alike."""
    return _step(0, _END_OF_STAND_IN) if last_left_out.get("role") == "tool" else [_reply(_END_OF_STAND_IN)]


def _reply(text: str) -> Message:
    return {"role": "assistant", "reasoning": THOUGHT, "content": f"<think>{THOUGHT}</think>{text}"}


def _step(number: int, text: str) -> list[Message]:
    turn, id_ = calling(1, None), f"call{number:05}"
    (call,), (result,) = turn.reply["tool_calls"], turn.results
    reply = {**turn.reply, "reasoning": THOUGHT, "tool_calls": [{**call, "id": id_}]}
    return [reply, {**result, "tool_call_id": id_, "content": text}]


class Shape(NamedTuple):
    """What a template may treat one chat differently by, from its start."""

    instructions: tuple[str, ...]
    """The roles of those that it opens with."""
    has_calls: bool

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Shape":
        roles = takewhile(INSTRUCTIONS.__contains__, (message.get("role", "") for message in messages))
        return cls(tuple(dict.fromkeys(roles)), any(message.get("tool_calls") for message in messages))


async def is_exact(render: Render, shape: Shape) -> bool:
    """Play chats of this shape, and compare each of their prompts with its whole rendering."""
    numbers = range(1, LARGEST_NUMBER + 5)
    # The texts repeat, because Mistral's templates take every question that equals the last for the last.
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
        if not compared >= {_kind(part[-1]) for part in scene}:  # A template that refuses has shown nothing.
            return False
    return True
