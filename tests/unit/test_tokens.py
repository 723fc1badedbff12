import asyncio
from array import array
from functools import cache
from itertools import accumulate
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support import checkpoint
from turnstile import tokens
from turnstile.tokens import PieceCache, cannot_overlap
from turnstile.vocabulary import Vocabulary

END, START = "<|im_end|>", "<|im_start|>"
WORDS = ["a", "b", "hello", " world", " ", "  ", "\n", "é", "好", "<", "<|", "|>", "im_end"]

PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
SHAPES = {
    "space before the first word": {
        "splitter": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    },
    "space after every marker": {"splitter": pre_tokenizers.Metaspace(prepend_scheme="always")},
    "legacy normalizer": {"normalizer": PREPEND},
    "rstrip": {"splitter": pre_tokenizers.Metaspace(prepend_scheme="first"), "rstrip": True},
    "lstrip": {"normalizer": PREPEND, "lstrip": True},
    "single word": {"normalizer": PREPEND, "single_word": True},
    "normalized": {"normalizer": PREPEND, "normalized": True},
}
EXACT = ["byte level", *list(SHAPES)[:4]]


@cache
def tokenizer(shape):
    if shape == "byte level":
        return checkpoint.tokenizer().backend_tokenizer
    flags = {"normalized": False, **SHAPES[shape]}
    built = Tokenizer(models.BPE(unk_token="<unk>"))
    built.normalizer, built.pre_tokenizer = flags.pop("normalizer", None), flags.pop("splitter", None)
    corpus = [first + second for first in WORDS for second in WORDS if "好" not in first + second]
    built.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False))
    built.add_special_tokens([AddedToken(marker, **flags) for marker in (END, START)])
    return built


class Cached:
    def __init__(self, shape="byte level", size=2**20, cuts=(END, START)):
        self._tokenizer = tokenizer(shape)
        self.tokenized = []
        self.cache = PieceCache({cut: self._tokenizer.token_to_id(cut) for cut in cuts}, self._encode, size)

    async def _encode(self, text):
        self.tokenized.append(text)
        return self.whole(text)

    def whole(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode(self, text, owner="ann"):
        self.tokenized.clear()
        return asyncio.run(self.cache.encode(text, owner))


texts = st.lists(st.sampled_from(WORDS) | st.sampled_from([END, START]), max_size=10).map("".join)


@pytest.mark.parametrize("shape", EXACT)
@settings(max_examples=150)
@given(
    st.lists(texts, min_size=1, max_size=4),
    st.sampled_from([1, 1000, 2**20]),
    st.sampled_from([[END], [END, START]]),
)
def test_the_ids_are_those_of_the_whole_text(shape, parts, size, cuts):
    cached = Cached(shape, size, cuts)
    growing = ["".join(parts[:count]) for count in range(len(parts) + 1)]
    for text in [*growing, *parts, "".join(reversed(parts))]:
        assert cached.encode(text) == cached.whole(text)


@pytest.mark.parametrize("shape", ["byte level", *SHAPES])
def test_the_self_check_fails_where_a_cut_changes_the_ids(shape):
    assert asyncio.run(Cached(shape).cache.is_exact()) == (shape in EXACT)


def test_text_that_comes_out_as_a_cut_token_is_tokenized_whole():
    cached = Cached("legacy normalizer", cuts=["<unk>"])
    for text in ("a好b<unk>a", "b<unk>a", "a好b"):
        assert cached.encode(text) == cached.whole(text)


OVERLAPPING = ["]~b]", "[e~[", "]~!b[", "[e~[!"]
"""As in MiniMax's vocabulary, where a marker can begin with the end of another, or of itself."""


@cache
def overlapping():
    built = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate("][~be!a")}, []))
    built.add_special_tokens(OVERLAPPING)
    return built


@settings(max_examples=100)
@given(st.lists(st.lists(st.sampled_from([*OVERLAPPING, "]~b", "~b]", "[e~", "e~[", "!", "a"])), max_size=3))
@example([["]~b]", "]~b]", "[e~", "]~b]", "[e~["]])
def test_a_text_is_split_at_a_token_only_where_no_other_overlaps_it(parts):
    async def encode(text):
        return overlapping().encode(text).ids

    cuts = {cut: overlapping().token_to_id(cut) for cut in OVERLAPPING[:2]}
    pieces, texts = PieceCache(cuts, encode, 2**20, OVERLAPPING), list(map("".join, parts))
    for text in [*texts, "".join(texts), "".join(reversed(texts))]:
        assert asyncio.run(pieces.encode(text, "ann")) == overlapping().encode(text).ids


@pytest.mark.parametrize("shape", EXACT)
@given(st.lists(st.lists(st.sampled_from([*WORDS, END, END, START])), max_size=4), st.integers(1, 30))
def test_a_growing_text_has_the_same_ids_from_batches_of_any_length(shape, parts, length):
    cached = Cached(shape)
    with mock.patch.object(tokens, "_BATCH", length):
        for text in accumulate(map("".join, parts)):
            ids = cached.encode(text)
            assert ids == cached.whole(text)
            assert getattr(ids, "packed", None) in (None, array("I", ids).tobytes())


@pytest.mark.parametrize(
    "change", ["ids[0] = 1", "del ids[0]", "ids += [1]", "ids.append(1)", "ids.reverse()"]
)
def test_ids_that_are_changed_lose_their_packed_form(change):
    ids = Cached().encode(f"one{END}two")
    assert ids.packed
    exec(change, {"ids": ids})
    assert ids.packed is None


def test_only_the_new_pieces_are_tokenized():
    cached = Cached()
    cached.encode(f"one{END}two{END}")
    cached.encode(f"one{END}two{END}three{END}four")
    assert cached.tokenized == [f"{END}three{END}four"]


def test_an_owner_gains_nothing_from_anothers_text():
    cached, text = Cached(), f"one{END}secret{END}"
    cached.encode(text, "ann")
    cached.encode(text, "bob")
    assert cached.tokenized == [text]
    cached.encode(text, "ann")
    assert cached.tokenized == []


def test_the_cache_forgets_the_oldest_pieces_to_stay_within_its_size():
    cached, pieces = Cached(size=20_000), [f"{END}{number} {'word ' * 200}" for number in range(100)]
    for piece in [*pieces, END + "too long to keep " * 2000]:
        cached.encode(piece)
    cached.encode("".join(pieces))
    kept = [piece for piece in pieces if piece not in cached.tokenized[0]]
    assert kept == pieces[-len(kept) :]
    assert 10_000 < sum(len(piece) + 4 * len(cached.whole(piece)) for piece in kept) <= 20_000


@pytest.mark.parametrize(
    ("token", "others", "safe"),
    [
        ("</s>", ["<s>", "<unk>"], True),
        ("</s>", ["</s>\n"], False),
        ("</s>", ["<<"], False),
        ("\n<end>", [], False),
        ("##", [], False),
        ("<end>", ["<end"], False),
    ],
)
def test_a_token_that_could_be_read_as_part_of_another_is_no_place_to_cut(token, others, safe):
    assert cannot_overlap(token, [token, *others]) == safe


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.of(checkpoint.tokenizer(), checkpoint.tokenizer().convert_tokens_to_ids("</tool_call>"))


@pytest.mark.parametrize(
    ("text", "special"),
    [(END, True), ("a</s>b", True), ("<|user|", False), ("|", False), ("</think>", False), ("", False)],
)
def test_the_vocabulary_finds_only_whole_special_tokens(vocabulary, text, special):
    assert vocabulary.holds_special(text) == special


@pytest.mark.parametrize(("spelling", "token"), [(END, 2), ("<|absent|>", None), ("</tool_call>", None)])
def test_a_token_past_the_models_size_has_no_id(vocabulary, spelling, token):
    assert vocabulary.id_of(spelling) == token
