"""Does the model's turn end?

A reply that only runs out of tokens proves nothing, since the model may be thinking or wordy. The check
fails if the model wrote its end of turn and the reply went on, or if the client was shown that marker.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from turnstile.cli.check.replies import SeenReply
from turnstile.cli.check.results import (
    START_TURNSTILE,
    TRY_WITHOUT_PROXY,
    CheckResult,
    failed,
    not_seen,
    passed,
    quoted,
)
from turnstile.cli.check.subject import Subject, assistant, user
from turnstile.cli.errors import Refused
from turnstile.cli.prefixes import shared_end
from turnstile.cli.terminal import counted
from turnstile.history.profile import SETTINGS

_QUESTION = user("What is the capital of France? Answer in one short sentence.")
_TOKENS = 1024
# Ways to ask a model to think less. Mistral's tokenizer refuses the first, and gpt-oss reads only
# `reasoning_effort`.
_BREVITIES: tuple[dict[str, Any], ...] = (
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}, "reasoning_effort": "low"},
    {"reasoning_effort": "none"},
)


async def turn_ends(subject: Subject) -> CheckResult:
    markers = {one["id"]: one["text"] for one in (subject.profile or {}).get("end_of_turn", ())}
    replies = []
    async for reply, was_given in _replies(subject):
        if fault := await _overrun(subject, reply, markers):
            return fault
        if _ended(subject, reply, markers):
            subject.thinking = 2 * reply.tokens if reply.thought else 0
            marker = markers.get(reply.ids[-1]) if reply.ids else None
            if marker and reply.answer.endswith(marker):
                return failed(f"The reply shows its end of turn: {quoted(reply.answer)}.", TRY_WITHOUT_PROXY)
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


async def _replies(subject: Subject) -> AsyncIterator[tuple[SeenReply, bool]]:
    """Replies to requests that make it ever easier for the model to end its turn.

    Each comes with whether the request already held the answer, so that only the end was left to write.
    """
    yield (first := await subject.ask([_QUESTION], _TOKENS, max_time=subject.left / 3)), False
    if first.thought or "<think>" in first.answer:
        for fields in _BREVITIES:
            if reply := await _unless_refused(subject, [_QUESTION], max_time=subject.left / 2, **fields):
                subject.brevity = fields
                yield reply, False
                # The caller wants another reply, so these fields did not help. Stop sending them, since
                # they may make the parser take reasoning for the answer.
                subject.brevity = {}
                break
    answered = [_QUESTION, assistant("The capital of France is Paris.")]
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    if reply := await _unless_refused(subject, answered, max_time=subject.left / 2, **going_on):
        yield reply, True


async def _unless_refused(
    subject: Subject, messages: list[dict[str, str]], **fields: Any
) -> SeenReply | None:
    try:
        return await subject.ask(messages, _TOKENS, **fields)
    except Refused as refusal:
        if refusal.status != HTTPStatus.BAD_REQUEST:
            raise
        return None


def _ended(subject: Subject, reply: SeenReply, markers: dict[int | None, str]) -> bool:
    """Whether the model ended its turn.

    `stop_reason` is usually None then. It is a token's id if stock vLLM stopped at an EOS other than the
    first, or if one of the server's default stops is the end of turn itself.
    """
    reason = reply.stop_reason
    is_marker = isinstance(reason, int) and (reason in markers or subject.profile is None)
    return reply.finish_reason == "stop" and (reason is None or is_marker)


async def _overrun(subject: Subject, reply: SeenReply, markers: dict[int | None, str]) -> CheckResult | None:
    """A failure if the reply went on past the model's end of turn."""
    for token in reply.ids[:-1]:
        if token in markers:
            return failed(f"The model wrote {markers[token]}, and the reply went on.", TRY_WITHOUT_PROXY)
    if subject.profile is None:
        advice = f"The checkpoint names the wrong EOS, which Turnstile corrects. {START_TURNSTILE}"
    elif any(SETTINGS in marker["sources"] for marker in subject.profile["end_of_turn"]):
        advice = "Correct or remove the setting profile.end_of_turn; turnstile inspect shows the template's."
    else:
        return None  # `markers` came from the template, so the loop above has looked for its closer.
    if (hidden := _hidden_in_answer(reply)) and (closer := await _closer(subject)) in hidden:
        return failed(
            f"The model wrote token {closer}, with which its template ends a reply, and the reply went on.",
            advice,
        )
    return None


def _hidden_in_answer(reply: SeenReply) -> set[int]:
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
