"""Where the loop guard's rule begins and ends: its waits, what it cannot know, and its settings' limits."""

from itertools import count, cycle
from math import isqrt

import pytest

from tests.unit.stops.test_loop_kinds import SENTENCES, cut_at, page_of, rows
from turnstile.settings import Settings

WAIT, BLOCK = 5120, 256
AFTER_THE_WAIT = range(WAIT, WAIT + BLOCK + 1)
"""The first block is always news."""
WORDS = ["apple", "river", "stone"]
PEGS = ["left", "middle", "right"]


def shuffled(n, chance):
    return chance.choice(SENTENCES["English"]) + " "


def numbered(n, _):
    return f"{n}. Be kind to others.\n"


def readings(values):
    return lambda n, chance: f"The sensor was read. It showed {10 * chance.randint(1, values)} degrees.\n"


CUT = {
    "zeros": lambda n, _: "0, ",
    "dots": lambda n, _: ". ",
    "shuffled sentences": shuffled,
    "numbered sentences": numbered,
    "a count": lambda n, _: f"{n}\n",
    "a countdown": lambda n, _: f"{9000 - n}\n",
    "numbered users": lambda n, _: f"user{n}\n",
    "four readings": readings(4),
    "moves in words": lambda n, chance: "Move a disk from the {} peg to the {} peg.\n".format(
        *chance.sample(PEGS, 2)
    ),
}
SPARED = {
    "five readings": lambda: rows(readings(5)),
    "primes": lambda: (f"{n}, " for n in count(2) if all(n % by for by in range(2, isqrt(n) + 1))),
    "times": lambda: rows(lambda n, _: f"{n * 7 // 60 % 24:02}:{n * 7 % 60:02}\n"),
    "a very long cycle": lambda: cycle([page_of(lambda words: " ".join(words) + ".", 4200)]),
}


@pytest.mark.parametrize("kind", CUT)
def test_what_is_no_cycle_of_prose_is_cut_after_5120_tokens(kind):
    assert cut_at(rows(CUT[kind]), 2 * WAIT) in AFTER_THE_WAIT


@pytest.mark.parametrize("kind", SPARED)
def test_a_runaway_that_looks_like_a_correct_reply_goes_on(kind):
    assert cut_at(SPARED[kind](), 3 * WAIT) is None


def test_each_new_word_adds_a_block_to_the_wait():
    def with_new(words):
        def row(n, chance):
            return shuffled(n, chance) + (" ".join(words) + ". ") * (n == 300)

        return cut_at(rows(row), 2 * WAIT)

    one, two, three = (with_new(WORDS[:size]) for size in (1, 2, 3))
    assert (one > AFTER_THE_WAIT[-1], two - one, three - two) == (True, BLOCK, BLOCK)


@pytest.mark.parametrize(
    ("given", "judges_news"),
    [
        ({"loop_max_period": 512}, True),
        ({"loop_max_period": 511}, False),
        ({"loop_copies": 11}, True),
        ({"loop_copies": 12}, False),
    ],
    ids=str,
)
def test_with_too_little_to_judge_news_against_only_exact_cycles_are_cut(given, judges_news):
    rule = Settings(**given).loop_rule
    assert (cut_at(rows(numbered), 2 * WAIT, rule) is not None) == judges_news
    assert cut_at(cycle(["0, "]), 2 * WAIT, rule) in AFTER_THE_WAIT
