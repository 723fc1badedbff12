import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.history.chats import Template, assistant, calling, result, system, user
from tests.unit.history.models import CHATML, encode
from turnstile.errors import ContextFull
from turnstile.history.truncation import Shortened, Window, fit, measure_with, shorten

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


def shortened(messages, window):
    return asyncio.run(shorten(messages, window, measure_with(Template(CHATML), window)))


def step(name, text, calls=1, *, thinks=False):
    ids = [f"{name}-{call}" for call in range(calls)]
    reply = {**calling(), "tool_calls": [calling(call_id=id_)["tool_calls"][0] for id_ in ids]}
    thought = [{"role": "assistant", "content": "", "reasoning": f"Step {name}"}] * thinks
    return [*thought, reply, *(result(f"{id_} {text}", id_) for id_ in ids)]


def loop(count, text=PROSE, name="s"):
    return [step(f"{name}{number}", text) for number in range(count)]


def flat(steps):
    return [message for step in steps for message in step]


STEPS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), st.booleans()), max_size=14)


@settings(max_examples=100)
@given(st.lists(STEPS, min_size=1, max_size=3), st.sampled_from([None, 10, 500]))
def test_whole_steps_go_oldest_first_and_a_turn_too_large_keeps_its_question(shapes, max_tokens):
    window, last = Window(800, max_tokens), len(shapes) - 1
    turns = [
        [
            step(f"{turn}.{at}", PROSE * size, calls, thinks=thinks)
            for at, (size, calls, thinks) in enumerate(shape)
        ]
        for turn, shape in enumerate(shapes)
    ]

    def without(count, steps=0):
        messages = [system("S")]
        for turn in range(count, last + 1):
            messages += [
                user(f"Task {turn}"),
                *flat(turns[turn][steps:]),
                *[assistant("Done")] * (turn < last),
            ]
            steps = max(steps - len(turns[turn]), 0)
        return messages

    kept = shortened(without(0), window)
    assert kept.messages == without(kept.turns, kept.steps)
    assert length(kept.messages) <= window.room
    assert kept.messages[-1] == without(0)[-1]
    assert (kept.turns == kept.steps == 0) == (length(without(0)) <= window.room)
    assert not kept.steps or (kept.turns >= last - 1 and length(without(kept.turns)) > window.room)
    if last and length([system("S"), user("Task"), *flat(turns[-2])]) > window.room:
        assert kept.turns == last - 1


@pytest.mark.parametrize("text", [PROSE, DIGITS], ids=["prose", "a token a byte"])
@pytest.mark.parametrize("rules", ["S", PROSE * 40], ids=["short instructions", "long instructions"])
def test_a_loop_keeps_its_task_and_its_prefix_through_a_request_to_continue(text, rules):
    window, messages, drops = Window(1500, 150), [system(rules), user("Task")], []
    for number, more in enumerate(loop(50, text)):
        messages += [assistant("Not yet."), user("continue")] * (number == 35) + more
        kept = shortened(messages, window)
        drops.append(kept.steps)
        assert (kept.messages[1], kept.turns) == (user("Task"), 0)
        assert window.room // 4 <= length(kept.messages) <= window.room or not kept.steps
    moves = [later - earlier for earlier, later in pairwise(drops) if later != earlier]
    assert min(moves) > 0
    assert len(moves) <= drops[-1] / 3


def test_the_newest_step_stays_even_if_it_does_not_fit():
    newest = step("big", PROSE * 50)
    kept = shortened([user("Task"), *flat(loop(3)), *newest], Window(200, None))
    assert (kept.messages, kept.steps) == ([user("Task"), *newest], 3)


def test_the_turn_before_goes_whole_if_its_question_leaves_no_room():
    messages = [user(PROSE * 50), *flat(loop(30)), assistant("A"), user("R")]
    assert shortened(messages, Window(400, None)) == Shortened([user("R")], turns=1)


def test_a_result_that_comes_late_goes_with_its_call():
    call, first, second = step("late", PROSE, calls=2)
    tied = [call, first, *step("between", PROSE * 40), second]
    kept = shortened([user("Task"), *tied, *flat(loop(1))], Window(400, None))
    assert (kept.messages, kept.steps) == ([user("Task"), *flat(loop(1))], 1)


def test_what_a_user_said_between_steps_outlasts_them():
    messages = [user("Task"), *flat(loop(2)), user("Do this instead"), *flat(loop(40, name="t"))]
    kept = shortened(messages, Window(600, None)).messages
    assert kept[:2] == [user("Task"), user("Do this instead")]
    assert kept[2:] == messages[-len(kept[2:]) :]


def test_a_reminder_after_every_result_does_not_crowd_the_steps_out():
    steps = [[*step, user(f"Reminder {at}: {PROSE}")] for at, step in enumerate(loop(100))]
    kept = shortened([user("Task"), *flat(steps)], Window(1000, None))
    assert length(kept.messages) <= 750
    assert 100 - kept.steps >= 3


def test_steps_of_a_fifth_of_the_context_do_not_move_the_prefix_every_time():
    text = "international " * 190
    drops = [
        shortened([user("Task"), *flat(loop(count, text))], Window(1000, 50)).steps for count in range(30)
    ]
    assert 0 < len(set(drops)) - 1 <= drops[-1] / 2


@pytest.mark.parametrize("answer", [[], [assistant("Not yet.")]], ids=["between steps", "as a new turn"])
def test_a_newest_step_that_takes_the_replys_room_does_not_take_the_task_too(answer):
    window, newest = Window(1000, 500), step("big", PROSE * 55)
    said = [*answer, user("continue")]
    kept = shortened([user("Task"), *flat(loop(30)), *said, *flat(loop(2, name="t")), *newest], window)
    assert kept.messages == [user("Task"), *said, *newest]
    assert window.room < length(kept.messages) < window.context


def test_an_instruction_between_a_result_and_a_remark_starts_no_new_turn():
    steps = [[*step, system("S"), user("Go on")] for step in loop(20)]
    kept = shortened([user("Task"), *flat(steps)], Window(600, None))
    assert (kept.messages[0], kept.turns, kept.steps > 0) == (user("Task"), 0, True)


def test_a_user_who_speaks_after_a_result_that_overflows_is_answered():
    stuck, window = [user("Task"), *flat(loop(2)), *step("big", PROSE * 50)], Window(400, None)
    assert shortened([*stuck, user("Read less")], window) == Shortened([stuck[0], user("Read less")], steps=3)
    assert shortened([*stuck, user(PROSE * 50)], window).messages[-1] == user(PROSE * 50)


def test_earlier_remarks_outlast_their_steps_up_to_an_eighth_of_the_context():
    remarks = [user(f"{at:02}".ljust(100, ".")) for at in range(12)]  # Each counts as 25 tokens.
    steps = [[*step, remark] for step, remark in zip(loop(12), remarks, strict=True)]
    kept = shortened([user("Task"), *flat(steps), *flat(loop(60, name="t"))], Window(1000, None))
    assert [message for message in kept.messages if message in remarks] == remarks[-5:]
