"""The control tokens that open or close a turn, of any role.

A token that frames a question is a boundary even if replies hold it too, as with Harmony's `<|end|>`,
because it is enough to forge a turn. Any other token that a reply can hold, such as `<think>` or
`<tool_call>`, is none.
"""

import re
from collections.abc import Iterator, Sequence

from turnstile.history.layout import Layout
from turnstile.history.markers import find_markers, markers_in, read_interior
from turnstile.history.scenes import ASK, ASK_3, CALL_2, REPLY, RESULT, RESULT_2, RULE, Stage, chat
from turnstile.vocabulary import Vocabulary

# A template that never renders reasoning can still write an empty thought into each header, and
# then only their names tell these markers from the header's own.
_OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


async def read_boundaries(
    stage: Stage, vocabulary: Vocabulary, layout: Layout, ends: Sequence[str]
) -> tuple[str, ...]:
    """`ends` are the markers at which the model's turn ends."""
    plain, interior = await stage.plain(), await read_interior(stage)
    header, closer = markers_in(plain.after(ASK), vocabulary), markers_in(layout.closer, vocabulary)
    opener = markers_in(plain.after(REPLY).removeprefix(layout.closer), vocabulary)

    sure = [*opener, *(marker for marker in closer if marker in header), layout.terminator, *ends]
    if not set(opener) <= set(header):
        # The user has a marker of its own, so the first new one in a reply's header is the like of it.
        sure += [marker for marker in header if marker not in sure and not _OF_REASONING.search(marker)][:1]

    likely = [marker for marker in markers_in(plain.after(ASK_3), vocabulary) if marker in header]
    for rendering in (plain, await stage.instructed(), await stage.instructed("developer")):
        for text in (rendering.before(RULE), rendering.after(RULE), rendering.before(ASK)):
            likely += _outside_prose(text, vocabulary)
    likely += await _around_results(stage, vocabulary, {*sure, *likely}, layout)

    opens_thought = {last for text in interior.before_thought for last in markers_in(text, vocabulary)[-1:]}
    sure += [
        marker
        for marker in likely
        if not (interior.holds(marker) or marker in opens_thought or _OF_REASONING.search(marker))
    ]
    return tuple(marker for marker in dict.fromkeys(sure) if vocabulary.ids.get(marker) in vocabulary.added)


def _outside_prose(text: str, vocabulary: Vocabulary) -> Iterator[str]:
    """A default system message may mention visible tokens, which frame nothing."""
    end, leading = 0, True
    for found in find_markers(text, vocabulary):
        leading = leading and not text[end : found.start()].strip()
        end = found.end()
        if leading or _is_special(found[0], vocabulary):
            yield found[0]


async def _around_results(stage: Stage, vocabulary: Vocabulary, known: set[str], layout: Layout) -> list[str]:
    if (turn := await stage.tool_turn()) is None:
        return []
    ongoing = await stage.ongoing(*turn.messages, tools=True)
    finished = await stage.finished(*chat(ASK), turn.reply, tools=True)
    of_the_call = set(markers_in(finished.after(CALL_2), vocabulary)) - known
    before = markers_in(ongoing.after(CALL_2), vocabulary)
    opener = [marker for marker in before if marker not in of_the_call and marker != layout.terminator]
    prompt = set(markers_in((await stage.plain()).after(ASK_3), vocabulary))
    after = markers_in(ongoing.after(RESULT) + ongoing.after(RESULT_2), vocabulary)
    found = [*opener, *(marker for marker in after if marker not in prompt)]
    if any(marker in known or _is_special(marker, vocabulary) for marker in opener):
        # Visible tags such as `<tool_response>` then stand within a turn, where clients write them too.
        return [marker for marker in found if _is_special(marker, vocabulary)]
    return found


def _is_special(marker: str, vocabulary: Vocabulary) -> bool:
    return vocabulary.ids.get(marker) in vocabulary.special
