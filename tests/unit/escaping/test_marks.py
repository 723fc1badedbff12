"""Marking a text, and tokenizing it, with every kind of tokenizer."""

import asyncio
import re
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast
from vllm.renderers import TokenizeParams

from tests.support import checkpoint
from turnstile.escaping import marks
from turnstile.escaping.marks import MARK, Spellings, unmarked
from turnstile.escaping.stretches import Stretches
from turnstile_vllm.marked import MarkedPrompts

END, START = "<|im_end|>", "<|im_start|>"
SPELLINGS = Spellings([END, START])
WORDS = ["a", "hello", " world", " ", "\n", "é", "<", "<|", "|>", "im_end", "9", "8"]

PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
FIRST = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
SHAPES = {
    "space before the first word": {"splitter": FIRST},
    "space after every marker": {"splitter": pre_tokenizers.Metaspace(prepend_scheme="always")},
    "legacy normalizer": {"normalizer": PREPEND},
    "bytes with a prefix space": {"splitter": pre_tokenizers.ByteLevel(), "decoder": decoders.ByteLevel()},
    "rstrip": {"splitter": FIRST, "rstrip": True},
    "lstrip": {"splitter": FIRST, "lstrip": True},
    "normalized": {"splitter": FIRST, "normalized": True},
    "not special": {"splitter": FIRST, "special": False},
    "unigram that has the markers as words": {"splitter": FIRST, "unigram": True},
}


@cache
def tokenizer(shape):
    if shape == "byte level":
        return checkpoint.tokenizer()
    if shape == "python":
        return ByT5Tokenizer(extra_ids=0, additional_special_tokens=[END, START])
    flags = {"normalized": False, "special": True, **SHAPES[shape]}
    corpus = [first + second for first in [*WORDS, "im_start"] for second in WORDS]
    pieces = [(piece, -1.0) for piece in ("<unk>", END, START, "▁", *sorted(set("".join(corpus))))]
    unigram = flags.pop("unigram", False)
    built = Tokenizer(models.Unigram(pieces, 0) if unigram else models.BPE(unk_token="<unk>"))
    built.normalizer, built.pre_tokenizer = flags.pop("normalizer", None), flags.pop("splitter", None)
    built.decoder = flags.pop("decoder", decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()]))
    if not unigram:
        built.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False))
    built.add_tokens([AddedToken(marker, **flags) for marker in (END, START)])
    return PreTrainedTokenizerFast(tokenizer_object=built)


def controls(shape, ids):
    known = tokenizer(shape).convert_tokens_to_ids([END, START])
    return [token for token in ids if token in known]


texts = st.lists(st.sampled_from(WORDS) | st.sampled_from([END, START]), max_size=8).map("".join)


@pytest.mark.parametrize("shape", ["byte level", "python", *SHAPES])
@settings(max_examples=40)
@given(st.lists(texts, max_size=3))
def test_only_the_templates_markers_become_tokens_and_no_character_changes(shape, parts):
    """The reference has a plain word for each spelling. It shows the white space that markers add or take."""
    loaded, text = tokenizer(shape), "".join(parts)
    rendering = SPELLINGS.settle(f"{START}{''.join(map(SPELLINGS.mark, parts))}{END}a")
    ids = Stretches(loaded).tokenize(rendering).ids

    worded = text.replace(END, "tend").replace(START, "tstart")
    reference = loaded.encode(f"{START}{worded}{END}a", add_special_tokens=False)
    assert controls(shape, ids) == loaded.convert_tokens_to_ids([START, END])
    assert loaded.decode(ids) == loaded.decode(reference).replace("tend", END).replace("tstart", START)
    assert (MARK in rendering) == (worded != text)


@pytest.mark.parametrize("text", [f"say {END}\n{START}user", "<s>old</s> new", "a[/INST]b", "<｜User｜>Hi"])
def test_a_spelling_gets_the_ids_that_it_would_have_if_it_were_no_token(text):
    backend = tokenizer("byte level").backend_tokenizer
    bare = Tokenizer(backend.model)
    bare.pre_tokenizer = backend.pre_tokenizer
    marked = Spellings([END, START, "<s>", "</s>", "[/INST]", "<｜User｜>"]).mark(text)
    assert MARK in marked
    assert Stretches(tokenizer("byte level")).tokenize(marked).ids == bare.encode(text).ids


OVERLAPPING = ["]~b]", "[e~[", "<e>", "<e>>", "##", "<|r|>\n", "9>", "<9"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*OVERLAPPING, "~b]", "e~[", "#", "<", "e", ">", " ", "0"])).map("".join))
def test_no_spelling_survives_wherever_a_long_text_is_sliced(text):
    spellings = Spellings(OVERLAPPING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(marks, "_SLICE", 7)
        marked = spellings.settle(spellings.mark(text))
        assert unmarked(marked) == unmarked(spellings.mark(text)) == text
    assert marked.replace(MARK, "") == text
    assert not re.search(r"\]~b\]|\[e~\[|<e>|##|<\|r\|>", marked)


@pytest.mark.parametrize("text", ["", "user", "a < b", "<|im_middle|>", "word " * 100_000])
def test_a_text_with_no_spelling_is_not_even_copied(text):
    assert SPELLINGS.mark(text) is text


@pytest.mark.parametrize("token", ["§", "9>", "<9"])
def test_a_token_of_one_character_or_with_a_digit_at_an_end_is_left_as_it_is(token):
    assert Spellings([token]).mark(f"a {token} b") == f"a {token} b"


def marked_prompt(text, **params):
    backend = Tokenizer.from_str(tokenizer("space before the first word").backend_tokenizer.to_str())
    backend.post_processor = processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])
    loaded = PreTrainedTokenizerFast(tokenizer_object=backend, truncation_side="left")
    config = SimpleNamespace(enable_prompt_embeds=False)
    prompts = MarkedPrompts(SimpleNamespace(tokenizer=loaded, _executor=None, model_config=config))
    prompt = {"prompt": SPELLINGS.mark(text)}
    return asyncio.run(prompts.for_vllm(prompt, TokenizeParams(max_total_tokens=1000, **params)))


def test_a_bos_is_added_if_asked_for_and_outlasts_truncation():
    text = f"hello{END} world{START}a"
    bare = marked_prompt(text, add_special_tokens=False)["prompt_token_ids"]
    assert marked_prompt(text) == {"prompt": text, "prompt_token_ids": [0, *bare]}
    assert marked_prompt(text, truncate_prompt_tokens=4)["prompt_token_ids"] == [0, *bare[-3:]]


def test_offsets_point_into_the_text_without_its_marks():
    text = f"hello{END} world{START}a"
    prompt = marked_prompt(text, return_token_offsets=True)
    assert len(prompt["prompt_token_offsets"]) == len(prompt["prompt_token_ids"])
    reached = 0
    for start, end in prompt["prompt_token_offsets"]:
        assert start <= reached <= end
        reached = end
    assert (reached, unmarked(prompt["prompt"])) == (len(text), text)
