import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnstile.stops.endings import Cause, Ending
from turnstile.stops.matcher import Matcher, Plan
from turnstile.stops.patterns import compile_all
from turnstile.stops.spec import EndOfTurn, Stops
from turnstile.vocabulary import Vocabulary

SPECIAL = "<|x|>"
VOCABULARY = Vocabulary(1, {SPECIAL: 0}, {0: SPECIAL}, {0: SPECIAL})


def plan(texts=(), patterns=(), *, include=False, markers=()):
    stops = Stops(tuple(texts), compile_all(patterns), include=include)
    return Plan(stops, EndOfTurn(texts=tuple(markers)), VOCABULARY)


def splits(text):
    """Every way of cutting `text` into pieces that leaves special tokens whole and alone."""
    units = re.findall(rf"{re.escape(SPECIAL)}|.", text, re.DOTALL)
    for cuts in product((False, True), repeat=max(len(units) - 1, 0)):
        pieces = units[:1]
        for cut, unit in zip(cuts, units[1:], strict=True):
            if cut or SPECIAL in (unit, pieces[-1]):
                pieces.append(unit)
            else:
                pieces[-1] += unit
        yield pieces


def stream(plan, pieces, *, hidden=True):
    """What a client that streams is sent, and the stop that fired."""
    matcher, sent = Matcher(plan), ""
    for piece in pieces:
        special = piece == SPECIAL
        if match := matcher.feed(piece, special=special, hidden=special and hidden):
            return sent + matcher.release(final=True), match.ending.stop
        sent += matcher.release(final=False)
    return sent + matcher.release(final=True), None


def naive_cut(text, texts, patterns, include):
    """The earliest end, then the first listed, then the leftmost start."""
    compiled = [re.compile(source) for source in (*map(re.escape, texts), *patterns)]
    for end in range(len(text) + 1):
        for pattern, start in product(compiled, range(end)):
            if pattern.fullmatch(text, start, end):
                return text[: end if include else start], text[start:end]
    return text, None


@pytest.mark.parametrize(
    ("text", "texts", "patterns", "shown", "stop"),
    [
        ("a\n\nb", ["\n\n"], [], "a", "\n\n"),
        ("abcd", ["abcd", "bc"], [], "a", "bc"),
        ("abcd", ["bc", "abc"], [], "a", "bc"),
        ("abcd", ["abc", "bc"], [], "", "abc"),
        ("aaab", ["aab"], [], "a", "aab"),
        ("a\nb\\nc", ["\\n"], [], "a\nb", "\\n"),
        ("Hi ##", ["###"], [], "Hi ##", None),
        ("好。🙂!", ["🙂"], [], "好。", "🙂"),
        ("Answer: 42.", [], [r"\d{1,4}\."], "Answer: ", "42."),
        ("123456.", [], [r"\d{1,4}\."], "12", "3456."),
        ("a123", [], [r"\d{1,3}"], "a", "1"),
        ("a12", ["2"], [r"\d\d"], "a1", "2"),
        ("a Q\nQ", [], ["(?m)^Q"], "a Q\n", "Q"),
        ("so STOP", [], ["(?i)stop"], "so ", "STOP"),
        ("éÉ", [], ["(?ai)É"], "é", "É"),
        ("xa: a:", [], [r"\ba:"], "xa: ", "a:"),
    ],
)
@pytest.mark.parametrize("include", [False, True])
def test_a_reply_is_cut_at_its_first_stop_however_it_is_split(text, texts, patterns, shown, stop, include):
    expected = shown + (stop if include and stop else ""), stop
    stops = plan(texts, patterns, include=include)
    assert {stream(stops, pieces) for pieces in splits(text)} == {expected}


@pytest.mark.parametrize(
    ("text", "texts", "patterns", "hidden", "include", "expected"),
    [
        ("a<|x|>b", ["<|x|>"], [], True, False, ("a", "<|x|>")),
        ("a<|x|>b", ["<|x|>"], [], False, False, ("a", "<|x|>")),
        ("a<|x|>b", ["<|x|>"], [], True, True, ("a<|x|>", "<|x|>")),
        ("ab<|x|>cd", ["b<|x|>c"], [], True, False, ("a", "b<|x|>c")),
        ("ab<|x|>cd", ["b<|x|>c"], [], True, True, ("ab<|x|>c", "b<|x|>c")),
        ("ab<|x|>d", ["b<|x|>c"], [], True, False, ("abd", None)),
        ("a<|x|>b", ["|"], [], True, False, ("ab", None)),
        ("a<|x|>b|", ["|"], [], False, False, ("a<|x|>b", "|")),
        ("a<|x|>b", [], [r"\|"], False, False, ("a<|x|>b", None)),
        ("-a<|x|>b", ["ab"], [], True, False, ("-", "ab")),
        ("-a<|x|>b", [], ["a[b]"], True, True, ("-ab", "ab")),
        ("-a<|x|>b", ["ab"], ["a[b]"], False, False, ("-a<|x|>b", None)),
    ],
)
def test_a_special_token_is_matched_only_whole(text, texts, patterns, hidden, include, expected):
    stops = plan(texts, patterns, include=include)
    assert {stream(stops, pieces, hidden=hidden) for pieces in splits(text)} == {expected}


@pytest.mark.parametrize(
    ("stops", "text", "sent"),
    [
        (plan(["#" * 40]), "Hi", "Hi"),
        (plan(["#" * 40]), "Hi ##", "Hi "),
        (plan(["#" * 40], include=True), "Hi ##", "Hi ##"),
        (plan([], [r"\d{1,4}\."]), "Answer", "Answer"),
        (plan([], [r"\d{1,4}\."]), "No. 123456", "No. 12"),
        (plan([], [r"\d{1,4}\."], include=True), "No. 1", "No. 1"),
        (plan(markers=["\nUser:"], include=True), "Hi\nUs", "Hi"),
    ],
)
def test_only_what_could_become_a_hidden_stop_is_held_back(stops, text, sent):
    matcher = Matcher(stops)
    matcher.feed(text)
    assert matcher.release(final=False) == sent
    assert sent + matcher.release(final=True) == text


@pytest.mark.parametrize(
    ("texts", "ending", "shown"),
    [([], Ending(Cause.END_OF_TURN), "Hi"), (["User:"], Ending(Cause.STOP, "User:"), "Hi\nUser:")],
)
def test_a_spelled_marker_is_never_shown_and_yields_to_the_callers_stop(texts, ending, shown):
    matcher = Matcher(plan(texts, markers=["\nUser:"], include=True))
    assert matcher.feed("Hi\nUser: more").ending == ending
    assert matcher.release(final=True) == shown


ALPHABET = "abA1 \né"
replies = st.text(ALPHABET, max_size=7) | st.text("ab", max_size=7)
strings = st.lists(
    st.text("ab", min_size=1, max_size=4) | st.text(ALPHABET, min_size=1, max_size=2), max_size=3
)
atoms = st.sampled_from(["a", "b", "ab", "É", ".", r"\d", r"\s", r"\W", "[ab]", "[^a]", r"[^\sb]", "[A-a]"])
bodies = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["{2}", "{1,3}", "{1,2}?"])),
        st.builds("(?:{})?{}".format, inner, inner),
        st.builds("{}(?:{}){{0,2}}".format, inner, inner),
        st.builds("{}{}".format, st.sampled_from(["^", r"\A", r"\b", r"\B"]), inner),
        st.builds("(?{}:{})".format, st.sampled_from(["i", "s", "m", "-i"]), inner),
    ),
    max_leaves=4,
)
patterns = st.lists(
    st.builds("{}{}".format, st.sampled_from(["", "(?i)", "(?ms)", "(?a)", "(?ai)"]), bodies),
    min_size=1,
    max_size=2,
)


@settings(max_examples=300)
@given(replies, strings, st.booleans())
def test_strings_cut_as_a_search_of_the_whole_text_does(text, texts, include):
    stops = plan(texts, include=include)
    assert {stream(stops, pieces) for pieces in splits(text)} == {naive_cut(text, texts, [], include)}


@settings(max_examples=400)
@given(replies, strings.map(lambda texts: texts[:1]), patterns, st.booleans())
def test_patterns_cut_where_python_finds_them(text, texts, sources, include):
    stops = plan(texts, sources, include=include)
    assert {stream(stops, pieces) for pieces in splits(text)} == {naive_cut(text, texts, sources, include)}


@settings(max_examples=200)
@given(
    st.text("abc", max_size=12),
    st.lists(st.text("ab", min_size=2, max_size=5), min_size=1, max_size=3),
    st.booleans(),
)
def test_what_is_held_back_is_the_longest_beginning_of_a_stop(text, texts, as_patterns):
    matcher, sent = Matcher(plan([], texts) if as_patterns else plan(texts)), ""
    for end, char in enumerate(text, 1):
        if matcher.feed(char):
            break
        sent += matcher.release(final=False)
        opening = next(at for at in range(end + 1) if any(stop.startswith(text[at:end]) for stop in texts))
        assert sent == text[:opening]
