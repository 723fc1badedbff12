"""Finding markers in a rendering, and telling which of them a model writes in the course of a reply.

A *marker* is a control token, or text that is plainly meant as one.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from turnstile.history.scenes import (
    ASK,
    ASK_2,
    ASK_3,
    CALL,
    CALL_2,
    REPLY,
    THOUGHT,
    Stage,
    calling,
    chat,
    reasoned,
)
from turnstile.vocabulary import Vocabulary

_SHAPES = (r"<+[^<>\s]+>+", r"\[+/?[A-Z_]+\]+")
_OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_PARTS = (THOUGHT, REPLY, CALL, CALL_2)
"""The parts of a reply, in the order in which a model writes them."""


def find_markers(text: str, vocabulary: Vocabulary) -> list[re.Match[str]]:
    """Each added token in `text` that is not a word or white space, and each text shaped like a marker."""
    added = vocabulary.added.values()
    tokens = [token for token in added if token in text and token.strip().strip("▁") and not token.isalnum()]
    tokens.sort(key=len, reverse=True)
    return list(re.finditer("|".join([*map(re.escape, tokens), *_SHAPES]), text))


def markers_in(text: str, vocabulary: Vocabulary) -> list[str]:
    return [found[0] for found in find_markers(text, vocabulary)]


def has_prose(text: str) -> bool:
    """Whether `text` has a letter outside whatever looks like a marker."""
    return any(map(str.isalpha, re.sub("|".join(_SHAPES), "", text)))


def names_reasoning(marker: str) -> bool:
    """Whether the spelling of `marker` suggests reasoning, as that of `<think>` does.

    A template that never renders reasoning can still write its markers. The name is then our only clue.
    """
    return bool(_OF_REASONING.search(marker))


@dataclass(frozen=True, slots=True)
class Interior:
    """What a template writes inside replies that have reasoning, tool calls, or text before a call."""

    joints: tuple[str, ...]
    """The texts that stand between two parts of one reply."""
    leads: tuple[str, ...]
    """The texts that stand between a question and the first part of its reply."""
    headers: tuple[str, ...]
    """The texts that follow a question whatever the reply is. The model does not write these."""
    before_thought: tuple[str, ...]
    """The texts that stand before reasoning that was sent as a field. Empty if the template ignores it."""

    def holds(self, marker: str) -> bool:
        """Whether the model can write `marker` inside a reply: between its parts, or after the header."""
        given = max(header.count(marker) for header in self.headers)
        return any(marker in joint for joint in self.joints) or any(
            lead.count(marker) > given for lead in self.leads
        )


async def read_interior(stage: Stage) -> Interior:
    question = chat(ASK)
    by_field = [
        await stage.finished(*question, reasoned(inline=False)),
        await stage.after_reasoning(inline=False),
    ]
    others = [await stage.finished(*question, reasoned(inline=True))]
    if turn := await stage.tool_turn():
        # Harmony refuses a call that has both reasoning and text, so each gets a scene of its own.
        thinking, speaking = {**turn.reply, "reasoning": THOUGHT}, {**turn.reply, "content": REPLY}
        by_field.append(await stage.ongoing(*question, thinking, *turn.results, tools=True))
        for reply in (turn.reply, speaking):
            others.append(await stage.ongoing(*question, reply, *turn.results, tools=True))
    else:  # A template may have a place for calls, and none for their results.
        others.append(await stage.finished(*question, calling(2, REPLY).reply, tools=True))

    joints, leads = [], []
    for rendering in (*by_field, *others):
        for word, following in pairwise(rendering.words):
            # Some templates store a reply's text after its calls, by when the model has ended its turn.
            if word in _PARTS and following in _PARTS[_PARTS.index(word) + 1 :]:
                joints.append(rendering.after(word))
            elif word == ASK and following in _PARTS:
                leads.append(rendering.after(word))
    plain, with_tools = await stage.plain(), await stage.with_tools()
    headers = (plain.after(ASK), plain.after(ASK_3), with_tools.after(ASK), with_tools.after(ASK_2))
    before_thought = tuple(rendering.before(THOUGHT) for rendering in by_field if THOUGHT in rendering)
    return Interior(tuple(joints), tuple(leads), headers, before_thought)
