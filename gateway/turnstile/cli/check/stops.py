"""Does a stop cut a reply exactly?

No model can be trusted to say what it is told to. So the stop is taken from what the model did say, and
the question is asked again. A model need not repeat itself either, even at temperature 0, but its token ids
show whether it has.
"""

import re
from dataclasses import dataclass
from itertools import accumulate

from turnstile.cli.check.replies import Reply
from turnstile.cli.check.results import (
    FIND_THE_CULPRIT,
    PASS_TOKEN_IDS,
    START_TURNSTILE,
    Result,
    failed,
    not_seen,
    passed,
    quoted,
)
from turnstile.cli.check.subject import Subject, user

_QUESTIONS = (
    "Repeat this sentence: The quick brown fox jumps over the lazy dog.",
    "Name the seven days of the week, in one sentence.",
    "Describe the sea in one sentence.",
    "Repeat this sentence: Every morning the baker opens her shop at six.",
)
_TOKENS = 12
_SHAPES = (
    # From inside one word to inside the next, which is where matching by tokens goes wrong.
    re.compile(r"(?<=\w\w)(?=(\w{1,3},? \w{2,3})\w)"),
    # Brackets are left out because they may belong to a marker, which a stop cannot enter.
    re.compile(r"(?<=[^\s<\[|/])(?=([^<>\[\]|\ufffd]{2}[^\s<>\[\]|\ufffd]).)", re.DOTALL),
)


@dataclass(frozen=True, slots=True)
class _Cut:
    stop: str
    before: str
    ids: list[int]
    """Those of the uncut reply, up to the event that completed the stop."""
    in_thought: bool


async def stop_cuts(subject: Subject, *, stream: bool) -> Result:
    tried, has_ids = 0, True
    for question in _QUESTIONS:
        uncut = await subject.ask(
            [user(question)], _TOKENS + subject.thinking, max_time=subject.left / 3, **subject.brevity
        )
        # The longer the way to the stop, the likelier a model is to stray. A thought's start is nearest.
        cuts = [cut for in_thought in (False, True) if (cut := _choose(uncut, in_thought))]
        if cuts:
            if result := await _try(subject, question, cuts[-1 if tried else 0], stream):
                return result
            tried, has_ids = tried + 1, bool(uncut.ids)
    if not tried:
        return not_seen(
            "The model said too little to take a stop from.",
            "Give it a larger --timeout, or check a server that has no default stops and no low max_time.",
        )
    if not has_ids:
        return not_seen("The replies differed, and came without token ids to show why.", PASS_TOKEN_IDS)
    return not_seen(
        "The model never began a reply the same way twice, or was cut before it got to the stop.",
        "Run the check again when the server is less busy, and see that nothing overrides temperature.",
    )


def _choose(reply: Reply, in_thought: bool) -> _Cut | None:
    texts = [piece.thought if in_thought else piece.answer for piece in reply.pieces]
    text = "".join(texts)
    for shape in _SHAPES:
        found = [match for match in shape.finditer(text) if text.index(match[1]) == match.start()]
        if found:
            # Not the very first, so that some whole tokens lie before it.
            match = next((one for one in found if one.start() >= 10), found[-1])
            lengths = accumulate(map(len, texts))
            last = next(place for place, length in enumerate(lengths) if length >= match.end(1))
            ids = [token for piece in reply.pieces[: last + 1] for token in piece.ids]
            return _Cut(match[1], text[: match.start()].lstrip(), ids, in_thought)
    return None


async def _try(subject: Subject, question: str, cut: _Cut, stream: bool) -> Result | None:
    """None if a reply never got to the stop."""
    fields = {"stream": stream, "stop_in_reasoning": cut.in_thought, **subject.brevity}
    budget = (len(cut.ids) or _TOKENS + subject.thinking) + 4
    # Stock vLLM has strings too, so only the pattern shows that it is Turnstile which cuts.
    for kind, field, value in (("stop", "stop", cut.stop), ("pattern", "stop_regex", re.escape(cut.stop))):
        reply = await subject.ask([user(question)], budget, **fields, **{field: [value]})
        if fault := _fault(reply, cut):
            advice = FIND_THE_CULPRIT if subject.profile else START_TURNSTILE
            return failed(f"With the {kind} {quoted(cut.stop)}, {fault}.", advice)
        if not _is_exact(reply, cut):
            return None
    detail = f"{quoted(cut.stop)} cut it after {quoted(cut.before)}, as a string and as a pattern."
    if not cut.in_thought:
        return passed(detail)
    return passed(
        detail,
        "The stop was tried in the model's reasoning, because its answer came too late or varied.",
        "Run the check again when the server is less busy, or with a larger --timeout.",
    )


def _shown(reply: Reply, cut: _Cut) -> str:
    """Parsers differ on the blank after a thought, and on whether one that was cut is reasoning at all."""
    if not cut.in_thought:
        return reply.answer.lstrip()
    text = reply.thought + reply.answer
    return cut.before if not reply.thought and text.endswith(cut.before) else text.lstrip()


def _is_exact(reply: Reply, cut: _Cut) -> bool:
    return (_shown(reply, cut), reply.finish_reason, reply.stop_reason) == (cut.before, "stop", cut.stop)


def _fault(reply: Reply, cut: _Cut) -> str | None:
    shown, ids = _shown(reply, cut), reply.ids
    if cut.stop in shown:
        return f"the reply was {quoted(shown)}, which holds it"
    if ids and len(ids) != reply.tokens:
        return f"the reply had {len(ids)} token ids, and a usage of {reply.tokens}"
    if not (ids and cut.ids) or any(one != other for one, other in zip(ids, cut.ids, strict=False)):
        return None  # The model said something else this time.
    if len(ids) < len(cut.ids) and reply.finish_reason != "stop":
        return None  # Its time ran out.
    if shown != cut.before:
        return f"the reply was {quoted(shown)} and not {quoted(cut.before)}"
    if not _is_exact(reply, cut):
        return f"the reply ended with {reply.ending}"
    if len(ids) > len(cut.ids):
        return f"the reply ran to {len(ids)} tokens, though {len(cut.ids)} complete it"
    return None
