"""Finding the *boundaries*: the control tokens that open or close a message of any role.

A token that opens or closes a question is enough to forge a turn. So it is a boundary even if replies contain
it too, as they do Harmony's `<|end|>`. Any other token that a reply can contain, such as `<think>` or
`<tool_call>`, is not a boundary.
"""

from collections.abc import Iterator, Sequence

from turnstile.history.layout import Layout
from turnstile.history.markers import find_markers, markers_in, names_reasoning, read_interior
from turnstile.history.scenes import ASK, ASK_3, CALL_2, REPLY, RESULT, RESULT_2, RULE, Stage, chat
from turnstile.vocabulary import Vocabulary


async def read_boundaries(
    stage: Stage, vocabulary: Vocabulary, layout: Layout, ends: Sequence[str]
) -> tuple[str, ...]:
    """The spelling of each boundary. `ends` are the markers at which the model's turn ends."""
    plain, interior = await stage.plain(), await read_interior(stage)
    header, closer = markers_in(plain.after(ASK), vocabulary), markers_in(layout.closer, vocabulary)
    opener = markers_in(plain.after(REPLY).removeprefix(layout.closer), vocabulary)

    sure = [*opener, *(marker for marker in closer if marker in header), layout.terminator, *ends]
    if not set(opener) <= set(header):
        # A question opens with a marker that a reply's header lacks, so each role has its own opener. We take
        # the first new marker in a reply's header to be the assistant's.
        sure += [marker for marker in header if marker not in sure and not names_reasoning(marker)][:1]

    likely = [marker for marker in markers_in(plain.after(ASK_3), vocabulary) if marker in header]
    for rendering in (plain, await stage.instructed(), await stage.instructed("developer")):
        for text in (rendering.before(RULE), rendering.after(RULE), rendering.before(ASK)):
            likely += _outside_prose(text, vocabulary)
    likely += await _around_results(stage, vocabulary, {*sure, *likely}, layout)

    opens_thought = {last for text in interior.before_thought for last in markers_in(text, vocabulary)[-1:]}
    sure += [
        marker
        for marker in likely
        if not (interior.holds(marker) or marker in opens_thought or names_reasoning(marker))
    ]
    return tuple(marker for marker in dict.fromkeys(sure) if vocabulary.ids.get(marker) in vocabulary.added)


def _outside_prose(text: str, vocabulary: Vocabulary) -> Iterator[str]:
    """The markers in `text` that are special tokens, or that come before any prose.

    A default system message may mention visible tokens in its prose. Those open and close nothing.
    """
    end, leading = 0, True
    for found in find_markers(text, vocabulary):
        leading = leading and not text[end : found.start()].strip()
        end = found.end()
        if leading or _is_special(found[0], vocabulary):
            yield found[0]


async def _around_results(stage: Stage, vocabulary: Vocabulary, known: set[str], layout: Layout) -> list[str]:
    """The markers that open and close a tool result. `known` holds the candidates that were found so far."""
    if (turn := await stage.tool_turn()) is None:
        return []
    ongoing = await stage.ongoing(*turn.messages, tools=True)
    finished = await stage.finished(*chat(ASK), turn.reply, tools=True)
    of_the_call = set(markers_in(finished.after(CALL_2), vocabulary)) - known
    before = ongoing.before(turn.results[0]["content"])
    if layout.terminator:
        before = before.rpartition(layout.terminator)[2]
    opener = [marker for marker in markers_in(before, vocabulary) if marker not in of_the_call]
    prompt = set(markers_in((await stage.plain()).after(ASK_3), vocabulary))
    after = markers_in(ongoing.after(RESULT) + ongoing.after(RESULT_2), vocabulary)
    found = [*opener, *(marker for marker in after if marker not in prompt)]
    if any(marker in known or _is_special(marker, vocabulary) for marker in opener):
        # This template opens a result as it does any other message. Visible tags such as `<tool_response>`
        # then stand inside that message, where clients write them too, so they are not boundaries.
        return [marker for marker in found if _is_special(marker, vocabulary)]
    return found


def _is_special(marker: str, vocabulary: Vocabulary) -> bool:
    return vocabulary.ids.get(marker) in vocabulary.special
