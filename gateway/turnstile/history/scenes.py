"""The *scenes*: short conversations that we have a template render, to see what it writes around messages.

Each text in a scene is a made-up word that no template contains. So the text between two such words in a
rendering is the template's own.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnstile.history.messages import Message
from turnstile.history.template import Probe

ASK, ASK_2, ASK_3, ASK_4 = "Qzask", "Qzagain", "Qzthird", "Qzfourth"
REPLY, REPLY_2, THOUGHT = "Qzreply", "Qzanswer", "Qzthought"
CALL, CALL_2, RESULT, RESULT_2 = "Qzfirstcall", "Qzlastcall", "Qzfirstresult", "Qzlastresult"
RULE, _TOOL = "Qzrule", "Qztool"

_WORD = re.compile(
    f"({'|'.join((ASK, ASK_2, ASK_3, ASK_4, REPLY, REPLY_2, THOUGHT, CALL, CALL_2, RESULT, RESULT_2, RULE))})"
)

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _TOOL,
            "description": "Looks a word up.",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "The word."}},
                "required": ["word"],
            },
        },
    }
]


class Rendering(str):
    """What a template made of a scene. It is empty if the template refused."""

    __slots__ = ()

    @property
    def words(self) -> list[str]:
        return _WORD.findall(self)

    def before(self, word: str) -> str:
        """The text from the previous word up to `word`, or nothing if `word` is missing."""
        pieces = _WORD.split(self)
        return pieces[pieces.index(word) - 1] if word in pieces else ""

    def after(self, word: str) -> str:
        """The text from `word` up to the next word, or nothing if `word` is missing."""
        pieces = _WORD.split(self)
        return pieces[pieces.index(word) + 1] if word in pieces else ""


@dataclass(frozen=True, slots=True)
class ToolTurn:
    """A reply of tool calls and their results, in a form that the template renders."""

    reply: Message
    results: list[Message]

    @property
    def messages(self) -> list[Message]:
        return [*chat(ASK), self.reply, *self.results]


class Stage:
    """Renders scenes with one template.

    It is a `Probe` that caches its renderings, and adds to each reply the fields that the template requires.
    """

    def __init__(self, probe: Probe) -> None:
        self.reply_fields: Mapping[str, str] = {}
        """The fields that the template requires of a reply, besides its content."""
        self._probe = probe
        self._played: dict[str, str | None] = {}

    @classmethod
    async def of(cls, probe: Probe) -> "Stage":
        if isinstance(probe, cls):
            return probe
        stage = cls(probe)
        # Some templates refuse a reply that has no reasoning, and some also refuse empty reasoning.
        for fields in ({}, {"reasoning": ""}, {"reasoning": "Hm."}):
            stage.reply_fields = fields
            if await stage.plain():
                return stage
        stage.reply_fields = {}
        return stage

    async def __call__(
        self, messages: Sequence[Message], *, prompt: bool, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str | None:
        messages = [
            {**self.reply_fields, **each} if each["role"] == "assistant" else each for each in messages
        ]
        key = repr((messages, prompt, tools))
        if key not in self._played:
            self._played[key] = await self._probe(messages, prompt=prompt, tools=tools)
        return self._played[key]

    async def ongoing(self, *messages: Message, tools: bool = False) -> Rendering:
        """The prompt for a reply to these messages."""
        return Rendering(await self(messages, prompt=True, tools=TOOLS if tools else None) or "")

    async def finished(self, *messages: Message, tools: bool = False) -> Rendering:
        """These messages with no generation prompt, as in training."""
        return Rendering(await self(messages, prompt=False, tools=TOOLS if tools else None) or "")

    async def plain(self) -> Rendering:
        return await self.ongoing(*chat(ASK, REPLY, ASK_2, REPLY_2, ASK_3))

    async def instructed(self, role: str = "system") -> Rendering:
        return await self.ongoing({"role": role, "content": RULE}, *chat(ASK))

    async def with_tools(self) -> Rendering:
        return await self.ongoing(*chat(ASK, REPLY, ASK_2), tools=True)

    async def after_reasoning(self, *, inline: bool) -> Rendering:
        """A chat whose first reply has reasoning.

        Some templates keep the reasoning of the latest reply only, so a second reply follows.
        """
        return await self.ongoing(*chat(ASK), reasoned(inline=inline), *chat(ASK_2, REPLY_2, ASK_3))

    async def tool_turn(self) -> ToolTurn | None:
        """Calls and their results, in a form that the template renders. None if it leaves results out.

        The last call always holds the word `CALL_2`, and its result is `RESULT_2`.
        """
        without_calls = None
        # Some templates allow only one call a reply, and some cannot read null content.
        for count, content in ((2, None), (1, None), (1, "")):
            turn = calling(count, content)
            rendering = await self.ongoing(*turn.messages, tools=True)
            if RESULT_2 in rendering.partition(CALL_2)[2]:
                return turn
            if RESULT_2 in rendering:
                without_calls = without_calls or turn
        return without_calls


def chat(*texts: str) -> list[Message]:
    """A conversation in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def reasoned(*, inline: bool) -> Message:
    """A reply with its reasoning in its text, or in the field where a reasoning parser puts it."""
    if inline:
        return {"role": "assistant", "content": f"<think>{THOUGHT}</think>{REPLY}"}
    return {"role": "assistant", "content": REPLY, "reasoning": THOUGHT}


def calling(count: int, content: str | None) -> ToolTurn:
    calls: list[Mapping[str, Any]] = []
    results: list[Message] = []
    for word, result in ((CALL, RESULT), (CALL_2, RESULT_2))[-count:]:
        id_ = f"call0000{len(calls)}"  # Mistral insists on nine characters.
        function = {"name": _TOOL, "arguments": json.dumps({"word": word})}
        calls.append({"id": id_, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": id_, "name": _TOOL, "content": result})
    return ToolTurn({"role": "assistant", "content": content, "tool_calls": calls}, results)


def shared_start(one: str, other: str) -> str:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((at for at, (left, right) in pairs if left != right), len(other))]
