from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.stops.scripts import Script, UntilThoughtEnds
from turnstile.stops.endings import Cause, Ending
from turnstile.stops.loops import LoopGuard, LoopRule
from turnstile.stops.reply import Prefix

END = Cause.END_OF_TURN
ACUTE = [b"\xc3", b"\xa9"]


@pytest.mark.parametrize(
    ("pieces", "options", "expected"),
    [
        (["a", "\n", "\n", "b"], {"stop": ["\n\n"]}, ("a", "\n\n", 3)),
        (["a\n", "\nb", "c"], {"stop": ["\n\n"]}, ("a", "\n\n", 2)),
        (["a", "#", "<|end|>", "b"], {"stop": ["##"]}, ("a#", END, 3)),
        (["a", "#"], {"stop": ["##"]}, ("a#", None, 2)),
        (["a", "<|", "end", "|>", "b"], {}, ("a<|end|>b", None, 5)),
        (["a", "<|end|>"], {"shows_special": True}, ("a", END, 2)),
        (["a", "<|end|>"], {"include": True}, ("a", END, 2)),
        (["a", "<|end|>"], {"include": True, "shows_special": True}, ("a<|end|>", END, 2)),
        (["a", "<|end|>"], {"stop": ["|"]}, ("a", END, 2)),
        (["a", "<|end|>"], {"stop": ["<|end|>"]}, ("a", "<|end|>", 2)),
        (["a", "b", "<|end|>"], {"stop": ["b<|end|>"]}, ("a", "b<|end|>", 3)),
        (["a", "<|x|>", "b"], {"stop": ["<|x|>"]}, ("a", "<|x|>", 2)),
        (["a", "<|x|>", "b"], {"stop": ["|"], "shows_special": True}, ("a<|x|>b", None, 3)),
        (["a", "b", "c"], {"ids": ["b"]}, ("a", "b", 2)),
        (["a", "b", "c"], {"ids": ["b"], "include": True}, ("ab", "b", 2)),
        (["caf", *ACUTE, "!"], {"stop": ["é"]}, ("caf", "é", 3)),
        (["caf", *ACUTE, "!", "?"], {"regex": [r"\W"]}, ("café", "!", 4)),
        (["a", ".", "b", ".", "c"], {"stop": ["."], "min_tokens": 2}, ("a.b", ".", 4)),
        (["a", "<", ">", "c"], {"stop": ["<>"], "min_tokens": 2}, ("a", "<>", 3)),
        (["1", ".", "2", "."], {"regex": [r"\d\."], "min_tokens": 2}, ("1.", "2.", 4)),
        (["b", "a", "b"], {"ids": ["b"], "min_tokens": 1}, ("ba", "b", 3)),
    ],
)
@pytest.mark.parametrize("burst", [1, 2, 8])
def test_a_reply_ends_with_the_token_that_completes_its_stop(pieces, options, expected, burst):
    assert Script(pieces, **options).play(burst) == expected


@pytest.mark.parametrize(
    ("pieces", "options", "expected"),
    [
        (["Q:", " hmm", "</think>", "42 ", "Q:"], {"stop": ["Q:"]}, ("Q: hmm</think>42 ", "Q:", 5)),
        (["Q:", "</think>", "Q:"], {"regex": ["^Q."]}, ("Q:</think>", "Q:", 3)),
        (["Q:", "</think>", "a", "Q:"], {"ids": ["Q:"]}, ("Q:</think>a", "Q:", 4)),
        (["Q:</think>4Q:2"], {"stop": ["Q:"]}, ("Q:</think>4", "Q:", 1)),
        (["hm", "</think>", "a"], {"stop": [">a"]}, ("hm</think>a", None, 3)),
        (["hm", "</think>", "a"], {"stop": ["</think>"]}, ("hm", "</think>", 2)),
        (["hm", "<|end|>", "a"], {"stop": ["a"]}, ("hm", END, 2)),
    ],
)
def test_a_callers_stops_wait_for_the_answer_unless_they_name_its_start(pieces, options, expected):
    assert Script(pieces, reasoning=UntilThoughtEnds(), **options).play() == expected


def test_a_token_on_which_the_engine_stopped_ends_the_turn_unseen():
    script = Script(["a", "b"])
    script.reply.advance(script.tokens, engine_stopped=True)
    assert (script.reply.release(final=True), script.reply.ending) == ("a", Ending(END))


@pytest.mark.parametrize(
    ("pieces", "options", "before", "through", "hidden"),
    [
        (["a", "ST", "OP"], {"stop": ["STOP"]}, Prefix(1), Prefix(3), "STOP"),
        (["a", "bST", "OPc"], {"stop": ["STOP"]}, Prefix(1, "b"), Prefix(2, "OP"), "STOP"),
        (["a", "STOP"], {"stop": ["STOP"], "include": True}, Prefix(1), Prefix(2), ""),
        (["a", "b"], {"ids": ["b"]}, Prefix(1), Prefix(2), "b"),
        (["a", "<|end|>"], {}, Prefix(1), Prefix(2), ""),
        (["a", "b"], {}, Prefix(2), Prefix(2), ""),
        (["a", b"\xc3"], {}, Prefix(1), Prefix(2), ""),
        (["a", *ACUTE], {"stop": ["é"]}, Prefix(1), Prefix(3), "é"),
        (["a", b"\xc3", b"\xa9!?"], {"stop": ["!"]}, Prefix(1, "é"), Prefix(1, "é!"), "!"),
        (["a", "<|x|>", "!"], {"stop": ["!"]}, Prefix(2), Prefix(3), "!"),
        (["a", "<|x|>", "!"], {"stop": ["<|x|>!"]}, Prefix(1), Prefix(3), "<|x|>!"),
        (["a", "<|x|>", "<|x|>"], {"stop": ["<|x|><|x|>"]}, Prefix(1), Prefix(3), "<|x|><|x|>"),
    ],
)
def test_a_reply_knows_its_tokens_with_and_without_the_stop(pieces, options, before, through, hidden):
    script = Script(pieces, **options)
    script.play()
    reply = script.reply
    assert (reply.before_stop(), reply.through_stop(), reply.hidden_stop) == (before, through, hidden)


@settings(max_examples=300)
@given(
    st.text("aé好", min_size=1, max_size=8),
    st.text("aé好", min_size=1, max_size=2),
    st.sets(st.integers(1, 23)),
)
def test_tokens_cut_at_any_byte_give_whole_characters(text, stop, cuts):
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    pieces = [data[start:end] for start, end in pairwise(edges)]
    script = Script(pieces, [stop])
    shown, found, _ = text.partition(stop)

    assert script.play()[:2] == (shown, found or None)
    before, through = script.reply.before_stop(), script.reply.through_stop()
    assert b"".join(pieces[: before.tokens]).decode() + before.rest == shown
    assert b"".join(pieces[: through.tokens]).decode() + through.rest == shown + found


@pytest.mark.parametrize(
    ("options", "why", "used"),
    [({}, Cause.LOOP, 32), ({"cut_loops": False}, None, 100), ({"min_tokens": 50}, Cause.LOOP, 64)],
)
def test_a_loop_is_cut_or_only_noticed(options, why, used):
    script = Script(["a"] * 100, guard=LoopGuard(LoopRule(span=32)), **options)
    assert script.play() == ("a" * used, why, used)
    assert script.reply.looped


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (Ending(END), None),
        (Ending(Cause.LENGTH), None),
        (Ending(Cause.STOP, 0), 0),
        (Ending(Cause.STOP, "Q:"), "Q:"),
        (Ending(Cause.LOOP), "repetition_detected"),
        (Ending(Cause.CANCELLED), "cancelled"),
    ],
)
def test_the_client_is_told_the_stop_or_the_abort(ending, reason):
    assert ending.stop_reason == reason


class FiresAt:
    def __init__(self, count):
        self._left = count

    def feed(self, token, text):
        self._left -= 1
        return self._left == 0


@pytest.mark.parametrize(
    ("pieces", "closes", "used"),
    [(["a", *ACUTE, "b"], False, 2), (["a", *ACUTE, "b"], True, 3), (["a", *[b"\xc3"] * 20], True, 10)],
)
def test_a_loop_that_may_be_closed_waits_a_little_for_the_end_of_a_character(pieces, closes, used):
    script = Script(pieces, guard=FiresAt(2), next_guard=FiresAt(1) if closes else None)
    assert script.play()[1:] == (Cause.LOOP, used)


@pytest.mark.parametrize(("stop", "taken", "why"), [([], 3, Cause.LOOP), (["think"], 2, Cause.STOP)])
def test_a_marker_of_several_tokens_is_read_by_the_stops_and_not_by_the_next_guard(stop, taken, why):
    script = Script(["a", "</", "think", ">", "b", "c"], stop, guard=FiresAt(1), next_guard=FiresAt(2))
    reply, tokens = script.reply, script.tokens
    reply.advance(tokens)
    assert reply.close_thought(tokens[1:4]) == taken
    assert reply.ending or reply.advance(tokens[4:]) == 2
    assert (reply.ending.cause, reply.looped) == (why, True)
