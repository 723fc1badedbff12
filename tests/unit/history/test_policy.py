import pytest

from turnstile.errors import Refusal
from turnstile.history.policy import Fallback, Policy, StopWords, Tokens

TEMPLATE, KEEP, DROP = StopWords
CANONICAL, SAMPLED = Tokens


@pytest.mark.parametrize(
    ("default", "asked", "obstacle", "settled"),
    [
        ((KEEP, CANONICAL), (None, SAMPLED), Fallback.CONFLICT, (KEEP, SAMPLED)),
        ((KEEP, SAMPLED), (TEMPLATE, CANONICAL), Fallback.MEDIA, (TEMPLATE, CANONICAL)),
        ((DROP, CANONICAL), (None, SAMPLED), Fallback.CONFLICT, (TEMPLATE, SAMPLED)),
        ((TEMPLATE, SAMPLED), (DROP, None), Fallback.CONFLICT, (DROP, CANONICAL)),
        ((KEEP, SAMPLED), (None, None), Fallback.NO_STORE, (TEMPLATE, CANONICAL)),
        ((KEEP, SAMPLED), (None, None), Fallback.ROUTE, (TEMPLATE, CANONICAL)),
        ((TEMPLATE, CANONICAL), (DROP, None), Fallback.NO_STORE, (DROP, CANONICAL)),
        ((DROP, CANONICAL), (None, None), Fallback.MEDIA, (TEMPLATE, CANONICAL)),
        ((DROP, CANONICAL), (None, None), Fallback.NO_TEXT_TEMPLATE, (TEMPLATE, CANONICAL)),
    ],
)
def test_an_operators_default_gives_way(default, asked, obstacle, settled):
    policy = Policy(*default).asking(*asked).facing(obstacle)
    assert (policy.stop_words, policy.tokens) == settled


@pytest.mark.parametrize(
    ("asked", "obstacle", "reason"),
    [
        ((DROP, SAMPLED), Fallback.CONFLICT, "`sampled` cannot go with `drop`"),
        ((DROP, None), Fallback.MEDIA, "`drop`: the prompt holds media"),
        ((None, SAMPLED), Fallback.NO_TEXT_TEMPLATE, "`sampled`: vLLM renders this model without"),
        ((KEEP, None), Fallback.NO_STORE, "`keep`: this server runs without a store"),
        ((None, SAMPLED), Fallback.ROUTE, "`sampled`: this route"),
    ],
)
def test_what_a_request_asks_for_by_name_is_refused_with_the_reason(asked, obstacle, reason):
    with pytest.raises(Refusal, match=reason) as refusal:
        Policy().asking(*asked).facing(obstacle)
    assert refusal.value.field == "history"
