"""Does a stored conversation's next turn hit the prefix cache?

A miss has innocent causes: no prefix caching, a block that is larger than the prompt, or another replica.
So the check also runs a control, which is one prompt sent again and again. It fails only if the control
always hits the cache and the conversation never does.
"""

import random
from time import monotonic

from turnstile.cli.check.gauges import read_gauges
from turnstile.cli.check.results import CheckResult, failed, not_seen, passed
from turnstile.cli.check.subject import Subject

_WORDS = "time year day way man world life hand part place week case point home water room night book".split()  # noqa: SIM905
_SHORT, _LONG = 128, 4500
"""Prompt lengths in `_WORDS`, which are a token each in most vocabularies.

The long one is for hybrid models, whose cache has blocks of about 2,000 tokens.
"""
_TURNS = 5
_TURN_TOKENS = 24
_ONE_REPLICA = (
    "See that the server has no --no-enable-prefix-caching, and run the check on one replica. "
    "With several, route a conversation's turns to the same one."
)


async def stored_hits_cache(subject: Subject) -> CheckResult:
    cache = gauges.cache if (gauges := await read_gauges(subject)) else {}
    if cache.get("enable_prefix_caching") == "False":
        return not_seen("The server has prefix caching off.", "Start it with --enable-prefix-caching.")
    block = int(size) if (size := cache.get("block_size", "")).isdecimal() else None
    most = (subject.context - subject.overhead - _TURNS * _TURN_TOKENS) * 2 // 3
    wanted = (max(_SHORT, 2 * block + 16),) if block else (_SHORT, _LONG // 4, _LONG)
    longest, took = 0, 0.0
    for words in sorted({min(words, most) for words in wanted if most > 0}):
        if longest and 2 * took > subject.left:
            break
        began = monotonic()
        result, longest = await _converse(subject, words)
        if result:
            return result
        took = monotonic() - began
    if not longest or (block and longest < block + subject.overhead):
        return not_seen("The context is too small to fill a block of the cache.", "Raise --max-model-len.")
    return not_seen(
        f"Neither a stored turn nor a repeated prompt of {longest:,} tokens came steadily from the cache.",
        _ONE_REPLICA,
    )


async def _converse(subject: Subject, words: int) -> tuple[CheckResult | None, int]:
    """Gives the result, or None if the control missed too, and the length of the first prompt."""
    conversation, control = await subject.client.new_conversation(), _noise(words)
    _, length = await _respond(subject, _noise(words), conversation)
    control_hits = 0
    for turn in range(2, _TURNS + 2):
        cached, prompt = await _respond(subject, "Go on.", conversation)
        # What the template puts before every chat is in the cache anyway.
        if cached > subject.overhead:
            detail = f"Turn {turn} took {cached:,} of its {prompt:,} prompt tokens from the cache."
            return passed(detail), length
        control_hits += (await _respond(subject, control))[0] > subject.overhead
    if control_hits < _TURNS - 1:
        return None, length
    detail = f"{_TURNS} stored turns in a row missed the cache, which a repeated prompt always hit."
    advice = (
        "Have the proxy send a conversation's turns to the same replica, with the same cache_salt. "
        "See with turnstile inspect that the template leaves earlier turns as they were."
    )
    return failed(detail, advice), length


def _noise(words: int) -> str:
    """Random words, so that no earlier run has put the same prompt in the cache."""
    return " ".join(random.choices(_WORDS, k=words))


async def _respond(subject: Subject, text: str, conversation: str | None = None) -> tuple[int, int]:
    """Gives the numbers of cached and of all prompt tokens. Only the Responses API always reports both."""
    body = {
        "model": subject.model,
        "input": text,
        "conversation": conversation,
        "max_output_tokens": 1,
        "max_time": subject.left + 5,
        "store": False,
        "history": {"strict": False},
    }
    usage = (await subject.client.respond(body))["usage"]
    return usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"]
