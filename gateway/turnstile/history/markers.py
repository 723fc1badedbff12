"""Finding markers in a rendering, and telling which of them a model writes in the course of a reply.

A *marker* is a control token, or text that is plainly meant as one.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from turnstile.history.scenes import ASK, ASK_2, ASK_3, CALL, CALL_2, REPLY, THOUGHT, Stage, chat, reasoned
from turnstile.vocabulary import Vocabulary

_SHAPES = (r"<+[^<>\s]+>+", r"\[+/?[A-Z_]+\]+")
_OF_A_REPLY = frozenset({THOUGHT, REPLY, CALL, CALL_2})


def find_markers(text: str, vocabulary: Vocabulary) -> list[re.Match[str]]:
    added = vocabulary.added.values()
    tokens = [token for token in added if token in text and token.strip().strip("▁") and not token.isalnum()]
    tokens.sort(key=len, reverse=True)
    return list(re.finditer("|".join([*map(re.escape, tokens), *_SHAPES]), text))


def markers_in(text: str, vocabulary: Vocabulary) -> list[str]:
    return [found[0] for found in find_markers(text, vocabulary)]


@dataclass(frozen=True, slots=True)
class Interior:
    """What a template writes inside replies that have reasoning, tool calls, or text before a call."""

    joints: tuple[str, ...]
    """Each stands between two parts of one reply."""
    leads: tuple[str, ...]
    """Each stands between a question and the first part of its reply."""
    headers: tuple[str, ...]
    """Each follows a question whatever the reply is, so the model does not write it."""
    before_thought: tuple[str, ...]
    """The leads of reasoning that came as a field. There are none if the template ignores the field."""

    def holds(self, marker: str) -> bool:
        given = max(header.count(marker) for header in self.headers)
        return any(marker in joint for joint in self.joints) or any(
            lead.count(marker) > given for lead in self.leads
        )


async def read_interior(stage: Stage) -> Interior:
    question = chat(ASK)
    by_field = [await stage.finished(*question, reasoned(inline=False))]
    others = [await stage.finished(*question, reasoned(inline=True))]
    if turn := await stage.tool_turn():
        # Harmony refuses a call that has both reasoning and text, so each gets a scene of its own.
        thinking, speaking = {**turn.reply, "reasoning": THOUGHT}, {**turn.reply, "content": REPLY}
        by_field.append(await stage.ongoing(*question, thinking, *turn.results, tools=True))
        for reply in (turn.reply, speaking):
            others.append(await stage.ongoing(*question, reply, *turn.results, tools=True))

    joints, leads = [], []
    for rendering in (*by_field, *others):
        for word, following in pairwise(rendering.words):
            if following in _OF_A_REPLY and word in _OF_A_REPLY:
                joints.append(rendering.after(word))
            elif following in _OF_A_REPLY and word == ASK:
                leads.append(rendering.after(word))
    plain, with_tools = await stage.plain(), await stage.with_tools()
    headers = (plain.after(ASK), plain.after(ASK_3), with_tools.after(ASK), with_tools.after(ASK_2))
    before_thought = tuple(rendering.before(THOUGHT) for rendering in by_field if THOUGHT in rendering)
    return Interior(tuple(joints), tuple(leads), headers, before_thought)
