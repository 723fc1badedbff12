import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnstile.stops import automaton
from turnstile.stops.patterns import MAX_MATCH_LENGTH, PatternError, PatternScanner, compile_all

EMPTY, LONG, COSTLY, INVALID = "without taking any text", "more than 1024", "steps a character", "not a valid"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("a?", EMPTY),
        ("a|", EMPTY),
        (r"\b", EMPTY),
        (r"[^\s\S]", "no character"),
        ("a+", LONG),
        ("(a+)+b", LONG),
        ("a{2,}", LONG),
        ("a{1025}", LONG),
        ("(?:a?){100}b", COSTLY),
        ("(a{0}){4000000000}b", COSTLY),
        ("(?:a{0})*b", COSTLY),
        ("(?:){4000000000}b", COSTLY),
        (r"(?:\b)*a", COSTLY),
        pytest.param("(" * 100 + "a" + ")" * 100 + "{1000}", COSTLY, id="deep groups"),
        ("a(?=b)", "no fixed cost"),
        ("(?<!a)b", "no fixed cost"),
        (r"(a)\1", "no fixed cost"),
        ("(?>a)b", "no fixed cost"),
        ("a{1,2}+", "no fixed cost"),
        ("a$", "text after its match"),
        (r"a\b", "text after its match"),
        (r"a\bb?", "text after its match"),
        ("(a", INVALID),
        ("[z-a]", INVALID),
        ("(?a)(?u)a", INVALID),
        ("a{99999999999999999999}", INVALID),
        pytest.param("(" * 500 + "a" + ")" * 500, INVALID, id="too deep to parse"),
    ],
)
def test_a_pattern_that_cannot_be_run_safely_is_refused_with_the_reason(source, reason):
    with pytest.raises(PatternError, match=reason):
        compile_all([source])


def test_the_patterns_of_a_request_share_one_budget():
    compile_all([".{1,600}x"])
    with pytest.raises(PatternError, match=COSTLY):
        compile_all([".{1,600}x", ".{1,600}y"])


def test_a_request_has_room_for_64_ordinary_patterns():
    assert len(compile_all(rf"Step {step}: \d{{1,3}}\." for step in range(64))) == 64


@pytest.mark.parametrize(
    ("source", "text", "found"),
    [
        (r"\w{1023}!", "a" * 1100 + "!", "a" * (MAX_MATCH_LENGTH - 1) + "!"),
        (r"(?:\b){500}a", "ba a", "a"),
        ("(a|aa){1,100}b", "a" * 300 + "b", "a" * 200 + "b"),
    ],
    ids=["longest", "chain of anchors", "exponential when backtracking"],
)
def test_a_pattern_at_the_limits_still_matches(source, text, found):
    (pattern,) = compile_all([source])
    hit = PatternScanner({pattern: 0}).scan(text, range(len(text)), True)
    assert (hit.text, hit.start) == (found, len(text) - len(found))


@given(
    st.lists(st.sampled_from([r"\b", r"\B", "^", "a?", " ?", r"(?:\b|\B)", r"(?:\b|a)", "."]), max_size=8),
    st.text("a \n!", max_size=10),
    st.sampled_from([0, 3, 1024]),
)
def test_a_chain_of_anchors_matches_as_in_python_however_many_passes_it_takes(parts, text, edges):
    source = f"(?m){''.join(parts)}!"
    spans = ((start, end) for end in range(len(text) + 1) for start in range(end))
    expected = next((span for span in spans if re.compile(source).fullmatch(text, *span)), None)
    with mock.patch.object(automaton, "_EDGES_PER_PASS", edges):
        hit = PatternScanner({compile_all([source])[0]: 0}).scan(text, range(len(text)), True)
    assert (hit and (hit.start, hit.consumed)) == expected


def test_the_earliest_of_many_matches_in_progress_is_pending():
    scanner, text = PatternScanner({compile_all(["[ab].{1000}!"])[0]: 0}), "xaxxb" * 500
    for at, char in enumerate(text):
        scanner.scan(char, [at], True)
        earliest = next((start for start in range(max(at - 1000, 0), at + 1) if text[start] != "x"), None)
        assert scanner.pending == earliest
