"""Does a stored conversation give the model the same tokens as resending its messages?"""

from collections.abc import Mapping
from typing import Any

from turnstile.cli.check.replies import SeenReply
from turnstile.cli.check.results import (
    MORE_TIME,
    PASS_TOKEN_IDS,
    TRY_WITHOUT_PROXY,
    CheckResult,
    failed,
    not_seen,
    passed,
)
from turnstile.cli.check.subject import Subject, assistant, user
from turnstile.cli.prefixes import shared_start
from turnstile.history.policy import StopWords, Tokens

# With this opening, the history holds a reply even if the model runs out of tokens before it answers.
_OPENING = (user("Hi"), assistant("Hello."))
_FIRST, _SECOND = user("Name a bird."), user("And a fish?")
_TOKENS = 8


async def stored_equals_resent(subject: Subject) -> CheckResult:
    conversation = await subject.client.new_conversation(*_OPENING)
    asking = {"max_time": subject.left / 2, **subject.brevity}
    reply = await subject.ask([_FIRST], _TOKENS + subject.thinking, conversation=conversation, **asking)
    if not reply.is_over:
        raise TimeoutError
    transcript = [*_OPENING, _FIRST, *_as_seen(reply), _SECOND]

    async def resend(fields: Mapping[str, Any]) -> SeenReply:
        return await subject.ask(transcript, 1, **fields)

    own = (subject.profile or {}).get("history", {})
    fields, policy, unseen = dict(subject.brevity), "", None
    if own.get("tokens") == Tokens.SAMPLED or own.get("stop_words") == StopWords.KEEP:
        # Under these policies a resent reply is rebuilt from its note. The comparison is fair only if
        # the model gives the same reply without a conversation, and the server then finds a note of it.
        again = await subject.ask([*_OPENING, _FIRST], _TOKENS + subject.thinking, **asking)
        is_same = bool(reply.ids and reply.answer.strip()) and again.ids == reply.ids
        policy = f", under {own['stop_words']} and {own['tokens']}"
        if not is_same or (resent := await resend(fields)).fallback:
            fields["history"] = {"stop_words": StopWords.TEMPLATE, "tokens": Tokens.CANONICAL}
            policy, resent = ", under template and canonical", await resend(fields)
            unseen = (
                "The server's own history policy was not seen: the model did not repeat its reply, "
                "or the note of it was out of reach."
            )
    else:
        resent = await resend(fields)
    stored = await subject.ask([_SECOND], 1, conversation=conversation, **fields)

    if _prompt(stored) != _prompt(resent):
        # A template may print the date or the time.
        earlier, resent = resent, await resend(fields)
        if _prompt(stored) != _prompt(resent):
            return _differs(stored, resent, is_steady=_prompt(resent) == _prompt(earlier))
    if not stored.prompt:
        return not_seen(
            "Both prompts have the same length, but came without their token ids.", PASS_TOKEN_IDS
        )
    detail = f"Stored and resent, the next prompt is the same {len(stored.prompt):,} tokens{policy}."
    if not reply.answer.strip():
        return passed(
            detail, "The model did not get to an answer, so the history held only one of ours.", MORE_TIME
        )
    return passed(detail, unseen, unseen and "Run the check on one API process, while it is idle.")


def _as_seen(reply: SeenReply) -> list[dict[str, str]]:
    """The reply as a client would resend it. History leaves out a reply that was cut before its answer."""
    if reply.finish_reason != "stop" and not reply.answer.strip():
        return []
    return [assistant(reply.answer) | ({"reasoning": reply.thought} if reply.thought else {})]


def _prompt(reply: SeenReply) -> tuple[list[int], int]:
    return reply.prompt, reply.usage["prompt_tokens"]


def _differs(stored: SeenReply, resent: SeenReply, *, is_steady: bool) -> CheckResult:
    if not is_steady:
        return not_seen(
            "The same messages gave another prompt each time.",
            "See whether the chat template prints the time, and that all replicas have the same template.",
        )
    lengths = f"{stored.usage['prompt_tokens']:,} tokens stored and {resent.usage['prompt_tokens']:,} resent"
    where = f", and they part after {shared_start(stored.prompt, resent.prompt):,}" if stored.prompt else ""
    return failed(f"The next prompt has {lengths}{where}.", TRY_WITHOUT_PROXY)
