"""Which ids close a thought, as vLLM's reasoning parsers see it."""

from functools import cache
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers.hf import get_cached_tokenizer

from tests.support.checkpoint import MODEL
from turnstile.vocabulary import Vocabulary
from turnstile_vllm.closing import parsed_marker

PROMPT, LOOP = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", " again and" * 50
ARGUMENTS = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}


@cache
def reading(spelled):
    """A tokenizer that has to spell the tags of a thought out, or one that has a token for each."""
    loaded = AutoTokenizer.from_pretrained(MODEL)
    loaded.add_tokens([] if spelled else ["<think>", "</think>", "<|channel>", "<channel|>"])
    loaded = get_cached_tokenizer(loaded)
    return loaded, Vocabulary.of(loaded, len(loaded))


def marker(name, prompt, reply, *, spelled=False):
    loaded, vocabulary = reading(spelled)
    said = SimpleNamespace(tokens=loaded.encode(reply), text=reply)
    choice = SimpleNamespace(prompt=loaded.encode(PROMPT + prompt), reply=said)
    find = parsed_marker(ReasoningParserManager.get_reasoning_parser(name), loaded, vocabulary)
    return loaded.convert_ids_to_tokens(list(find(choice, ARGUMENTS)))


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3"])
@pytest.mark.parametrize(
    ("prompt", "reply", "is_open"),
    [
        ("", f"<think>{LOOP}", True),
        ("<think>", LOOP, True),
        ("<think>", "\n" * 50, True),
        ("", f"<think>Hm </think>{LOOP}", False),
        ("<think>", "Hm </think>" + "\n" * 50, False),
        ("<think> </think>", LOOP, False),
    ],
    ids=["opened by the model", "opened by the prompt", "blank", "over", "blank answer", "no thinking"],
)
def test_only_an_open_thought_has_a_marker(name, prompt, reply, is_open):
    spelled = name == "olmo3"
    expected = ["</", "think", ">"] if spelled else ["</think>"]
    assert marker(name, prompt, reply, spelled=spelled) == (expected if is_open else [])


@pytest.mark.parametrize("loop", [LOOP, "\n" * 50], ids=["words", "blank"])
@pytest.mark.parametrize(("opening", "expected"), [("<|channel>thought\n", ["<channel|>"]), ("", [])])
def test_a_model_that_may_answer_at_once_has_a_marker_only_if_it_opened_a_thought(opening, expected, loop):
    assert marker("gemma4", "", opening + loop) == expected


def test_a_parser_that_names_no_marker_gives_none():
    assert marker("granite", "", f"Here is my thought process:{LOOP}") == []


def test_a_marker_whose_ids_the_parser_does_not_know_is_not_used():
    assert marker("olmo3", "<think>", LOOP, spelled=False) == []
