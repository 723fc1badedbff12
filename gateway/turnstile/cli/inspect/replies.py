"""Made-up replies with reasoning or a tool call. The template shows how its model would write them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnstile.history.markers import find_markers
from turnstile.history.messages import Message
from turnstile.history.profile import Profile
from turnstile.history.scenes import THOUGHT, Stage, chat, shared_start
from turnstile.vocabulary import Vocabulary

QUESTION, NEXT_QUESTION = "Name a city.", "Another?"
_THOUGHT, _ANSWER, _COUNTRY, _RESULT = "Any will do.", "Try Paris.", "Norway", "Oslo"

_TOOL = {
    "name": "capital",
    "description": "Names a country's capital.",
    "parameters": {
        "type": "object",
        "properties": {"of": {"type": "string", "description": "The country."}},
        "required": ["of"],
    },
}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "capital", "arguments": json.dumps({"of": _COUNTRY})},
}


@dataclass(frozen=True, slots=True)
class Script:
    """A first turn to rehearse."""

    holds: str
    """`reasoning` or `a tool call`."""
    prompt: str
    written: str
    """The reply as the model samples it, with the end of its turn."""
    resent: list[Message]
    """The reply as vLLM's parsers give it to a client, and the client's next message."""
    tools: Sequence[Mapping[str, Any]] | None = None


async def scripts(stage: Stage, vocabulary: Vocabulary, profile: Profile) -> list[Script]:
    """A reply with reasoning and a reply with a tool call, each only if the template can render it."""
    call = {**stage.reply_fields, "role": "assistant", "content": None, "tool_calls": [_CALL]}
    reasoning = await _reasoning(stage, vocabulary, profile)
    if reasoning is None:  # Some templates render reasoning only before a call.
        both = await _calling("reasoning", {**call, "reasoning": _THOUGHT}, stage, vocabulary, profile)
        reasoning = both if both and _THOUGHT in both.written else None
    calling = await _calling("a tool call", call, stage, vocabulary, profile)
    return [script for script in (reasoning, calling) if script]


async def _reasoning(stage: Stage, vocabulary: Vocabulary, profile: Profile) -> Script | None:
    reply: Message = {"role": "assistant", "content": _ANSWER, "reasoning": _THOUGHT}
    prompt, whole = await stage.ongoing(*chat(QUESTION)), str(await stage.finished(*chat(QUESTION), reply))
    if _THOUGHT not in whole:
        # The template does not render the field, but it may open a `<think>` block, or remove one.
        header, resent = prompt.rpartition(QUESTION)[2], await stage.after_reasoning(inline=True)
        thinks = "<think>" in header + whole.rpartition(QUESTION)[2] or (resent and THOUGHT not in resent)
        if not thinks or "</think>" in header:
            return None
        opening = "" if "<think>" in header else "<think>"
        whole = f"{prompt}{opening}{_THOUGHT}</think>{_ANSWER}{profile.layout.closer}"
    written = _written(prompt, whole, _ANSWER, vocabulary, profile)
    return Script("reasoning", prompt, written, [reply, *chat(NEXT_QUESTION)]) if written else None


async def _calling(
    holds: str, reply: Message, stage: Stage, vocabulary: Vocabulary, profile: Profile
) -> Script | None:
    tools = [{"type": "function", "function": _TOOL}]
    resent = [reply, {"role": "tool", "tool_call_id": _CALL["id"], "name": "capital", "content": _RESULT}]
    prompt = await stage(chat(QUESTION), prompt=True, tools=tools) or ""
    whole, found, _ = (await stage([*chat(QUESTION), *resent], prompt=True, tools=tools) or "").rpartition(
        _RESULT
    )
    written = _written(prompt, whole, _COUNTRY, vocabulary, profile) if found else ""
    return Script(holds, prompt, written, resent, tools) if written else None


def _written(prompt: str, whole: str, last_word: str, vocabulary: Vocabulary, profile: Profile) -> str:
    """The reply within `whole`, up to the end of its turn. Empty if `whole` lacks it."""
    header, reply = prompt.rpartition(QUESTION)[2], whole.rpartition(QUESTION)[2]
    start = len(shared_start(header, reply))
    # The two texts may begin to differ in the middle of a marker. Then the reply starts at that marker.
    start = min([start, *(found.start() for found in find_markers(reply, vocabulary) if found.end() > start)])
    head, found, tail = reply[start:].rpartition(last_word)
    if not found:
        return ""
    stops = [marker.text for marker in profile.end_of_turn]
    ends = [end for end in (*stops, profile.layout.terminator) if end and end in tail]
    end = min(ends, key=tail.index, default="")
    closing = tail.partition(end)[0] if end else tail
    if end not in stops:  # If the template's terminator does not end a turn, the model writes an EOS.
        usual = profile.layout.false_stops and [stop for stop in stops if stop not in profile.layout.stops]
        end = "".join((usual or stops)[:1])
    return head + found + closing + end
