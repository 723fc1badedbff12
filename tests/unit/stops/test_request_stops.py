"""The stops that a request's body and the operator's settings add up to, and what they may cost."""

import pytest

from tests.unit.stops.scripts import Script
from turnstile.api.options import take_options
from turnstile.apis import Api
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.history.profile import Profile
from turnstile.model import Model
from turnstile.settings import Settings
from turnstile.stops.patterns import compile_all
from turnstile.vocabulary import Vocabulary


def options(body, *, bans_repeated_ngrams=False, **settings):
    vocabulary = Vocabulary(10, {"<|end|>": 0}, {0: "<|end|>"}, {0: "<|end|>"})
    model = Model(["model"], "model", vocabulary, Profile(), bans_repeated_ngrams=bans_repeated_ngrams)
    gateway = Gateway(Settings(**settings), model, None, keyed=False)
    return take_options(dict(body), Api.COMPLETIONS, gateway, guarded=True)


def test_the_operators_stops_of_each_kind_are_listed_after_the_callers():
    body = {"stop": ["b", "both"], "stop_regex": "y", "stop_token_ids": 2}
    stops = options(body, stop=["both", "a"], stop_regex="x", stop_token_ids=[1]).stops
    assert (stops.texts, stops.ids) == (("b", "both", "a"), (2, 1))
    assert [pattern.source for pattern in stops.patterns] == ["y", "x"]


def test_a_request_has_room_for_64_stops_of_1024_characters():
    texts = tuple(f"{number:01024}" for number in range(64))
    assert options({"stop": list(texts)}).stops.texts == texts


@pytest.mark.parametrize(("source", "steps"), [(r"\d{1,4}\.", 18), (r".{1,200}\n", 401)])
def test_a_pattern_costs_so_many_steps_a_character(source, steps):
    assert [pattern.cost for pattern in compile_all([source])] == [steps]


@pytest.mark.parametrize(
    ("most", "too_many"), [({"n": 40}, {"n": 41}), ({"prompt": ["A"] * 40}, {"prompt": ["A"] * 41})]
)
def test_the_replies_to_one_request_share_16384_steps(most, too_many):
    pattern = {"stop_regex": r".{1,200}\n"}
    options(pattern | most)
    with pytest.raises(Refusal, match="`stop_regex` costs too much"):
        options(pattern | too_many)


@pytest.mark.parametrize(
    ("source", "text", "shown", "stop"),
    [(r"(?x) \d \.  # A list item.", "a 1. b", "a ", "1."), (r"\d{1,3}?", "a123", "a", "1")],
    ids=["verbose", "lazy"],
)
def test_a_pattern_may_be_verbose_or_lazy(source, text, shown, stop):
    assert Script([text], regex=[source]).play()[:2] == (shown, stop)


def test_a_server_that_cannot_ban_ngrams_names_the_flag_that_it_needs():
    body = {"no_repeat_ngram_size": 3}
    assert options(body, bans_repeated_ngrams=True).no_repeat_ngram_size == 3
    with pytest.raises(Refusal, match=r"--logits-processors .*:NoRepeatNGramLogitsProcessor"):
        options(body)


def test_no_server_bans_ngrams_in_a_beam_search():
    with pytest.raises(Refusal, match=r"`no_repeat_ngram_size` .* `use_beam_search`"):
        options({"no_repeat_ngram_size": 3, "use_beam_search": True}, bans_repeated_ngrams=True)
