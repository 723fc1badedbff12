import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoint import tokenizer
from turnstile.stops.loops import LoopGuard, LoopRule

DEFAULT = LoopRule()


def prose(length, seed=0):
    return random.Random(seed).choices(range(100, 50_000), k=length)


def cut_at(tokens, rule=DEFAULT, text=lambda token: "x"):
    guard = LoopGuard(rule)
    return next((count for count, token in enumerate(tokens, 1) if guard.feed(token, text(token))), None)


@pytest.mark.parametrize("period", [1, 2, 3, 17, 100, 250, 251, 499, 500, 501, 900, 1499, 1500, 1501, 2048])
@pytest.mark.parametrize("lead", [0, 1, 3001])
def test_a_cycle_is_cut_within_1024_tokens_or_five_copies(period, lead):
    cycle = prose(period, seed=1) * max(1024 // period + 1, 5)
    assert max(1000, 4 * period) <= cut_at(prose(lead) + cycle) - lead <= max(1024, 5 * period)


@pytest.mark.parametrize(
    "cycle",
    [
        [1] * 600 + [2],
        [1, 2] * 450 + [3],
        [*[1] * 900, 2, *[1] * 900, 3],
        [*prose(600) * 3, 1],
        [*prose(7) * 20, 1],
    ],
    ids=["run", "pairs", "two runs", "three blocks", "short"],
)
def test_a_cycle_with_repeats_inside_it_is_cut_too(cycle):
    assert cut_at(prose(50, seed=2) + cycle * 8) <= 50 + max(1024, 5 * len(cycle))


def test_endless_white_space_is_cut_though_it_has_no_cycle():
    assert 1000 <= cut_at(prose(2000), text=lambda token: " \n\t"[token % 3]) <= 1024


@pytest.mark.parametrize(
    "text",
    [lambda token: "", lambda token: " " if token % 50 else "x"],
    ids=["tokens with no text", "white space with a word now and then"],
)
def test_what_is_not_all_white_space_goes_on(text):
    assert cut_at(prose(3000), text=text) is None


@pytest.mark.parametrize(
    "text",
    ["." * 80, ". " * 80, "| not measured | 0.00 | 0.00 | 0.00 | n/a |\n" * 20, "1,000,000,000"],
    ids=["dots", "spaced dots", "table rows", "a billion"],
)
def test_ordinary_repetition_is_spared(text):
    assert cut_at([*prose(1200), *tokenizer().encode(text), *prose(100, seed=1)]) is None


@pytest.mark.parametrize(("period", "copies"), [(900, 2), (900, 3), (2049, 6), (1, 999)])
def test_too_few_copies_or_too_long_a_cycle_is_spared(period, copies):
    assert cut_at([*prose(9), *prose(period, seed=1) * copies, *prose(100, seed=2)]) is None


def naively_looping(tokens, rule):
    for period in range(1, rule.max_period + 1):
        span = max(rule.span, rule.copies * period)
        if len(tokens) >= span and tokens[-span:-period] == tokens[-span + period :]:
            return True
    return False


@settings(max_examples=300)
@given(
    st.builds(LoopRule, st.integers(32, 80), st.integers(3, 6), st.integers(1, 70)),
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=9), st.integers(1, 9)),
        min_size=1,
        max_size=3,
    ),
    st.integers(0, 20),
)
def test_a_tuned_rule_cuts_at_the_first_check_at_which_it_holds(rule, runs, lead):
    cycle = [token for run, copies in runs for token in run * copies]
    tokens = (prose(lead) + cycle * 100)[:500]
    checks = range(16, len(tokens) + 1, 16)
    assert cut_at(tokens, rule) == next((at for at in checks if naively_looping(tokens[:at], rule)), None)
