"""How a template changes the earlier part of a conversation as it goes on."""

import re
from datetime import date
from itertools import pairwise, permutations

from turnstile.history.markers import markers_in, names_reasoning, read_interior
from turnstile.history.scenes import ASK, ASK_2, ASK_3, REPLY, REPLY_2, THOUGHT, Stage, chat
from turnstile.vocabulary import Vocabulary

_MOST_TOKENS = 6


async def read_rewrites(stage: Stage, vocabulary: Vocabulary, today: date) -> dict[str, bool]:
    spaced = f"  {REPLY} \n"
    plain = await stage.ongoing(*chat(ASK, spaced, ASK_2)) or spaced
    return {
        "trims_replies": spaced not in plain,
        "drops_reasoning": await _drops_reasoning(stage, vocabulary),
        "prints_date": str(today.year) in plain and bool(re.search(rf"(?<!\d)0?{today.day}(?!\d)", plain)),
    }


async def _drops_reasoning(stage: Stage, vocabulary: Vocabulary) -> bool:
    """Whether the template leaves out the reasoning of earlier replies.

    Every template ignores a field that it does not know. So reasoning that was sent as a field and left out
    counts only if there is a sign that the model reasons.
    """
    plain = await stage.plain()
    in_history, in_prompt = (
        list(filter(names_reasoning, markers_in(plain.after(word), vocabulary))) for word in (ASK, ASK_3)
    )
    reasons = in_history != in_prompt or (await read_interior(stage)).before_thought
    for inline in (True, False) if reasons else (True,):
        rendering = await stage.after_reasoning(inline=inline)
        if rendering and THOUGHT not in rendering:
            return True
    return await _strips_another_block(stage, vocabulary)


async def _strips_another_block(stage: Stage, vocabulary: Vocabulary) -> bool:
    """Whether the template removes reasoning that stands between markers other than `<think>` tags.

    We do not know which markers the model uses, so we try pairs of the tokens whose names suggest reasoning.
    """
    tokens = [token for token in vocabulary.added.values() if names_reasoning(token) or "channel" in token]
    pairs = [pair for pair in permutations(tokens[:_MOST_TOKENS], 2) if set(pair) != {"<think>", "</think>"}]
    if not pairs:
        return False
    turns = [text for start, end in pairs for text in (ASK, start + THOUGHT + end + REPLY)]
    rendering = await stage.ongoing(*chat(*turns, ASK_2, REPLY_2, ASK_3))
    return (ASK, REPLY) in pairwise(rendering.words)
