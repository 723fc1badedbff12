"""Does a reply end exactly at a stop?

No model can be trusted to say what it is told to. So the check first asks with no stop, takes a stop from
that reply's text, and then asks again with the stop. A model need not repeat itself, even at temperature 0,
but its token ids show whether it has.
"""

import re
from dataclasses import dataclass
from itertools import accumulate

from turnstile.cli.check.replies import SeenReply
from turnstile.cli.check.results import (
    PASS_TOKEN_IDS,
    START_TURNSTILE,
    TRY_WITHOUT_PROXY,
    CheckResult,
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
# What a stop may look like, best first.
_SHAPES = (
    # From inside one word to inside the next, which is where matching by tokens goes wrong.
    re.compile(r"(?<=\w\w)(?=(\w{1,3},? \w{2,3})\w)"),
    # Any three characters. Brackets are left out because they may belong to a marker, and a stop does not
    # match inside a marker.
    re.compile(r"(?<=[^\s<\[|/])(?=([^<>\[\]|\ufffd]{2}[^\s<>\[\]|\ufffd]).)", re.DOTALL),
)


@dataclass(frozen=True, slots=True)
class _Target:
    """A stop that was taken from a reply, and what the same reply should be when it ends at that stop."""

    stop: str
    before: str
    """The text before the stop."""
    ids: list[int]
    """The reply's token ids, up to the event that completed the stop."""
    in_thought: bool


async def stop_is_exact(subject: Subject, *, stream: bool) -> CheckResult:
    tried, has_ids = 0, True
    for question in _QUESTIONS:
        whole = await subject.ask(
            [user(question)], _TOKENS + subject.thinking, max_time=subject.left / 3, **subject.brevity
        )
        # The later the stop, the likelier the model is to say something else before it. So the first try
        # uses a stop in the answer, and later tries use one in the reasoning, which comes sooner.
        targets = [target for in_thought in (False, True) if (target := _choose(whole, in_thought))]
        if targets:
            if result := await _try(subject, question, targets[-1 if tried else 0], stream):
                return result
            tried, has_ids = tried + 1, bool(whole.ids)
    if not tried:
        return not_seen(
            "In the time allowed, the model said too little to take a stop from.",
            "Give it a larger --timeout, or check a server that has no default stops and no low max_time.",
        )
    if not has_ids:
        return not_seen("The replies differed, and came without token ids to show why.", PASS_TOKEN_IDS)
    return not_seen(
        "The model never began a reply the same way twice, or was cut before it got to the stop.",
        "Run the check again when the server is less busy, and see that nothing overrides temperature.",
    )


def _choose(reply: SeenReply, in_thought: bool) -> _Target | None:
    texts = [piece.thought if in_thought else piece.answer for piece in reply.pieces]
    text = "".join(texts)
    for shape in _SHAPES:
        found = [match for match in shape.finditer(text) if text.index(match[1]) == match.start()]
        if found:
            # Prefer a match that has some whole tokens before it.
            match = next((one for one in found if one.start() >= 10), found[-1])
            lengths = accumulate(map(len, texts))
            last = next(place for place, length in enumerate(lengths) if length >= match.end(1))
            ids = [token for piece in reply.pieces[: last + 1] for token in piece.ids]
            return _Target(match[1], text[: match.start()].lstrip(), ids, in_thought)
    return None


async def _try(subject: Subject, question: str, target: _Target, stream: bool) -> CheckResult | None:
    """None if a reply never got to the stop."""
    fields = {"stream": stream, "stop_in_reasoning": target.in_thought, **subject.brevity}
    budget = (len(target.ids) or _TOKENS + subject.thinking) + 4
    # Stock vLLM has stop strings too, so only the pattern shows that Turnstile is what ends the reply.
    forms = (("stop", "stop", target.stop), ("pattern", "stop_regex", re.escape(target.stop)))
    for kind, field, value in forms:
        reply = await subject.ask([user(question)], budget, **fields, **{field: [value]})
        if fault := _fault(reply, target):
            advice = TRY_WITHOUT_PROXY if subject.profile else START_TURNSTILE
            return failed(f"With the {kind} {quoted(target.stop)}, {fault}.", advice)
        if not _is_exact(reply, target):
            return None
    detail = (
        f"{quoted(target.stop)} ended the reply after {quoted(target.before)}, as a string and as a pattern."
    )
    if not target.in_thought:
        return passed(detail)
    return passed(
        detail,
        "The stop was tried in the model's reasoning, because its answer came too late or varied.",
        "Run the check again when the server is less busy, or with a larger --timeout.",
    )


def _shown(reply: SeenReply, target: _Target) -> str:
    """The reply's text, in the part that the stop was taken from.

    Parsers differ on the white space after reasoning, and on whether unfinished reasoning is reported as
    reasoning or as the answer.
    """
    if not target.in_thought:
        return reply.answer.lstrip()
    text = reply.thought + reply.answer
    return target.before if not reply.thought and text.endswith(target.before) else text.lstrip()


def _is_exact(reply: SeenReply, target: _Target) -> bool:
    expected = (target.before, "stop", target.stop)
    return (_shown(reply, target), reply.finish_reason, reply.stop_reason) == expected


def _fault(reply: SeenReply, target: _Target) -> str | None:
    shown, ids = _shown(reply, target), reply.ids
    if target.stop in shown:
        return f"the reply was {quoted(shown)}, which holds it"
    if ids and len(ids) != reply.tokens:
        return f"the reply had {len(ids)} token ids, and a usage of {reply.tokens}"
    if not (ids and target.ids) or any(one != other for one, other in zip(ids, target.ids, strict=False)):
        return None  # The model said something else this time.
    if len(ids) < len(target.ids) and reply.finish_reason != "stop":
        return None  # Its time ran out.
    if shown != target.before:
        return f"the reply was {quoted(shown)} and not {quoted(target.before)}"
    if not _is_exact(reply, target):
        return f"the reply ended with {reply.ending}"
    if len(ids) > len(target.ids):
        return f"the reply ran to {len(ids)} tokens, though {len(target.ids)} complete it"
    return None
