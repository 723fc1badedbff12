"""How a template changes the earlier part of a conversation as it goes on."""

import re
from datetime import date

from turnstile.history.markers import markers_in, names_reasoning, read_interior
from turnstile.history.scenes import (
    ASK,
    ASK_2,
    ASK_3,
    REPLY,
    REPLY_2,
    THOUGHT,
    TOOL,
    Stage,
    chat,
    shared_start,
)
from turnstile.vocabulary import Vocabulary


async def read_rewrites(stage: Stage, vocabulary: Vocabulary, today: date) -> dict[str, bool]:
    spaced = f"  {REPLY} \n"
    plain = await stage.ongoing(*chat(ASK, spaced, ASK_2)) or spaced
    return {
        "trims_replies": spaced not in plain,
        "drops_reasoning": await _drops_reasoning(stage, vocabulary),
        "prints_date": str(today.year) in plain and bool(re.search(rf"(?<!\d)0?{today.day}(?!\d)", plain)),
    }


async def _drops_reasoning(stage: Stage, vocabulary: Vocabulary) -> bool:
    """Any template ignores a field that it does not know. That counts only if its model reasons."""
    plain = await stage.plain()
    in_history, in_prompt = (
        list(filter(names_reasoning, markers_in(plain.after(word), vocabulary))) for word in (ASK, ASK_3)
    )
    reasons = in_history != in_prompt or (await read_interior(stage)).before_thought
    for inline in (True, False) if reasons else (True,):
        rendering = await stage.after_reasoning(inline=inline)
        if rendering and THOUGHT not in rendering:
            return True
    return False


async def read_moved_tools(stage: Stage) -> str | None:
    """How the list of tools begins, if it stands only at the last question."""
    before, _, after = (await stage.with_tools()).partition(REPLY)
    if TOOL in before or TOOL not in after:
        return None
    without = (await stage.plain()).partition(REPLY_2)[2].replace(ASK_3, ASK_2)
    opening = after[len(shared_start(after, without)) : after.index(TOOL)]
    # Within a tool's JSON, the order of the keys depends on the client.
    return opening.partition("{")[0].strip() or opening
