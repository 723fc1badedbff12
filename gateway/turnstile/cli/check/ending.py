"""Does the model's turn end?

A reply that only runs out of tokens proves nothing, since the model may be thinking or wordy. The fault is
a model that wrote the end of its turn, and was made to go on.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from turnstile.cli.check.replies import Reply
from turnstile.cli.check.results import (
    FIND_THE_CULPRIT,
    START_TURNSTILE,
    Result,
    counted,
    failed,
    not_seen,
    passed,
    quoted,
)
from turnstile.cli.check.subject import Subject, assistant, user
from turnstile.cli.errors import Refused
from turnstile.cli.prefixes import shared_end
from turnstile.history.profile import SETTINGS

_QUESTION = user("What is the capital of France? Answer in one short sentence.")
_TOKENS = 1024
# Mistral's tokenizer refuses the first, and gpt-oss reads only the effort.
_BREVITIES: tuple[dict[str, Any], ...] = (
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}, "reasoning_effort": "low"},
    {"reasoning_effort": "none"},
)


async def turn_ends(subject: Subject) -> Result:
    markers = {one["id"]: one["text"] for one in (subject.profile or {}).get("end_of_turn", ())}
    replies = []
    async for reply, was_given in _replies(subject):
        if fault := await _overrun(subject, reply, markers):
            return fault
        if _ended(subject, reply, markers):
            subject.thinking = 2 * reply.tokens if reply.thought else 0
            marker = markers.get(reply.ids[-1]) if reply.ids else None
            if marker and reply.answer.endswith(marker):
                return failed(f"The reply shows its end of turn: {quoted(reply.answer)}.", FIND_THE_CULPRIT)
            where = f" at {marker}" if marker else ""
            after = "an answer that it was given" if was_given else counted(reply.tokens, "token")
            return passed(f"The model ended its turn{where}, after {after}.")
        replies.append(reply)
    if stops := [reply.stop_reason for reply in replies if reply.finish_reason == "stop"]:
        return not_seen(
            f"The server's default stop {quoted(stops[0])} ended the reply first.",
            "Check a server that has no default stops.",
        )
    doing = "thinking" if all(reply.thought and not reply.answer for reply in replies) else "writing"
    longest = counted(max(reply.tokens for reply in replies), "token")
    return not_seen(
        f"The model was still {doing} after {longest}, when its time or budget ran out.",
        "Give it a larger --timeout. If it never ends, see with turnstile inspect that it is a chat model, "
        "and that the chat template is its own.",
    )


async def _replies(subject: Subject) -> AsyncIterator[tuple[Reply, bool]]:
    """Each is easier to finish than the one before. With it comes whether the model was given its answer."""
    yield (first := await subject.ask([_QUESTION], _TOKENS, max_time=subject.left / 3)), False
    if first.thought or "<think>" in first.answer:
        for fields in _BREVITIES:
            if reply := await _unless_refused(subject, [_QUESTION], max_time=subject.left / 2, **fields):
                subject.brevity = fields
                yield reply, False
                # It did not help, and may make the parser take a thought for the answer.
                subject.brevity = {}
                break
    answered = [_QUESTION, assistant("The capital of France is Paris.")]
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    if reply := await _unless_refused(subject, answered, max_time=subject.left / 2, **going_on):
        yield reply, True


async def _unless_refused(subject: Subject, messages: list[dict[str, str]], **fields: Any) -> Reply | None:
    try:
        return await subject.ask(messages, _TOKENS, **fields)
    except Refused as refusal:
        if refusal.status != HTTPStatus.BAD_REQUEST:
            raise
        return None


def _ended(subject: Subject, reply: Reply, markers: dict[int | None, str]) -> bool:
    """Stock vLLM names the id if it is not the first EOS, and so does a default stop that is the marker."""
    reason = reply.stop_reason
    is_marker = isinstance(reason, int) and (reason in markers or subject.profile is None)
    return reply.finish_reason == "stop" and (reason is None or is_marker)


async def _overrun(subject: Subject, reply: Reply, markers: dict[int | None, str]) -> Result | None:
    for token in reply.ids[:-1]:
        if token in markers:
            return failed(f"The model wrote {markers[token]}, and the reply went on.", FIND_THE_CULPRIT)
    if subject.profile is None:
        advice = f"The checkpoint names the wrong EOS, which Turnstile corrects. {START_TURNSTILE}"
    elif any(SETTINGS in marker["sources"] for marker in subject.profile["end_of_turn"]):
        advice = "Correct or remove the setting profile.end_of_turn; turnstile inspect shows the template's."
    else:
        return None  # Then the markers are the template's.
    if (hidden := _hidden_in_answer(reply)) and (closer := await _closer(subject)) in hidden:
        return failed(
            f"The model wrote token {closer}, with which its template ends a reply, and the reply went on.",
            advice,
        )
    return None


def _hidden_in_answer(reply: Reply) -> set[int]:
    """The tokens that showed no text, though some of the answer came both before and after them."""
    shown = [place for place, piece in enumerate(reply.pieces) if piece.answer]
    inside = reply.pieces[shown[0] : shown[-1]] if shown else ()
    return {token for piece in inside if not (piece.answer or piece.thought) for token in piece.ids}


async def _closer(subject: Subject) -> int | None:
    """The first token that the template writes after a reply."""
    with suppress(Refused):
        one, other = [
            (await subject.ask([user("Hi"), assistant(word), user("Hi")], 1)).prompt for word in "aI"
        ]
        if shared := shared_end(one, other):
            return one[-shared]
    return None
