import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.history.chats import Template, assistant, calling, result, system, user
from tests.unit.history.models import CHATML, encode
from turnstile.errors import ContextFull
from turnstile.history.truncation import Window, fit

PROSE, DIGITS = "The quick brown fox jumps over the lazy dog. ", "3141592653" * 4


def fitted(messages, window, template=None):
    return asyncio.run(fit(messages, window, template or Template(CHATML)))


def length(messages):
    return len(encode(CHATML.render(messages)))


@pytest.mark.parametrize(("max_tokens", "room"), [(None, 750), (100, 900), (5000, 500)])
def test_the_reply_gets_the_room_that_it_asks_for_up_to_half_the_context(max_tokens, room):
    assert Window(1000, max_tokens).room == room


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=12), st.sampled_from([None, 10, 500]))
def test_whole_turns_go_oldest_first_and_only_if_they_must(shapes, max_tokens):
    turns = [
        [user(f"{turn} {PROSE * size}"), *([calling(), result("Rain"), user("And?")] * calls), assistant("A")]
        for turn, (size, calls) in enumerate(shapes)
    ]
    turns.append([user("Last"), calling(), result("Rain")])
    window = Window(400, max_tokens)

    def without(count):
        return [system("S"), *(message for turn in turns[count:] for message in turn)]

    kept, dropped = fitted(without(0), window)
    assert kept == without(dropped)
    assert length(kept) <= window.room
    assert (dropped == 0) == (length(without(0)) <= window.room)


def test_instructions_and_the_last_turn_stay_even_if_they_do_not_fit():
    later = {"role": "developer", "content": "D"}
    messages = [system("S"), user("Q"), assistant("A"), later, user(PROSE * 50)]
    assert fitted(messages, Window(100, None)) == ([messages[0], later, messages[-1]], 1)


def test_a_prompt_too_long_to_tokenize_counts_as_too_long():
    class Guarded(Template):
        async def encode(self, text):
            if len(text) > 1000:
                raise ContextFull(100, 100, exact=False)
            return encode(text)

    assert fitted([user("x" * 2000), assistant("A"), user("R")], Window(100, 1), Guarded(CHATML)) == (
        [user("R")],
        1,
    )


@pytest.mark.parametrize(
    ("text", "budgets"),
    [(PROSE, [100]), (PROSE, [100, 104, 108]), (DIGITS, [500])],
    ids=["prose", "changing budgets", "a token a byte"],
)
def test_the_start_of_the_prompt_moves_seldom_and_some_history_always_stays(text, budgets):
    messages, drops = [system("S")], []
    for turn in range(60):
        messages.append(user(text))
        kept, dropped = fitted(messages, Window(1000, budgets[turn % len(budgets)]))
        drops.append(dropped)
        assert not dropped or length(kept) >= 125
        messages.append(assistant("Yes."))
    moves = [later - earlier for earlier, later in pairwise(drops) if later != earlier]
    assert min(moves) > 0
    assert len(moves) <= drops[-1] / 3
