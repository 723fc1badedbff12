"""`sampled` beside PyPI's `renderers`, which extends a turn with code written for each family of models."""

from dataclasses import replace
from functools import cache

import pytest
from renderers import create_renderer
from renderers.configs import config_from_name

from tests.unit.history.chats import TOOLS, assistant, system, user
from tests.unit.history.checkpoints import real
from tests.unit.history.clients import Client, calls

CHATML, GLM = ("<|im_end|>", "<|im_end|>"), ("<|user|>", "<|observation|>")
FAMILIES = {
    "qwen3": ("qwen3", *CHATML),
    "qwen3.5": ("qwen3_5_think", *CHATML),
    "qwen3.8": ("qwen3_8", *CHATML),
    "nemotron-3": ("nemotron_3_nano", *CHATML),
    "nemotron-3.5": ("nemotron_3_5_lightning", *CHATML),
    "glm-4.5": ("glm4moe", *GLM),
    "glm-5.1": ("glm5_1", *GLM),
    "llama-3": ("llama3_2", "<|eot_id|>", "<|eot_id|>"),
}
"""For each renderer: its model's template in trl, and the tokens that end an answer and a call."""

LOOKED_UP = "endoftext begin_of_text end_of_text eom_id vision_start vision_end image_pad video_pad"
"""Tokens that a renderer expects in the vocabulary, though no template here spells them."""


@cache
def family(name):
    template, *ends = FAMILIES[name]
    others = (f"<|{token}|>" for token in LOOKED_UP.split())
    checkpoint = replace(real(f"trl/{template}"), eos=(*ends, *others), eos_token=ends[0])
    config = type(config_from_name(name))(thinking_retention="all")
    return checkpoint, create_renderer(checkpoint.tokenizer, config)


def bridge(name, client, reply, end, *following):
    """The next prompt's ids, by us and by the renderer."""
    checkpoint, renderer = family(name)
    prompt = client.ids
    opening = "" if checkpoint.decode(prompt).rstrip().endswith("<think>") else "<think>"
    sampled = client.answer(reply, opening, "Hm.</think>", "Ay", "e", end)
    client.ask(*following)
    return client.ids, renderer.bridge_to_next_turn(prompt, sampled, list(following), tools=TOOLS).token_ids


def client_of(name):
    client = Client(family(name)[0], tokens="sampled", tools=TOOLS)
    client.ask(system("Be brief."), user("Q"))
    return client


@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_of_a_tool_loop_gets_the_renderers_ids(name):
    client, (_, after_an_answer, after_a_call) = client_of(name), FAMILIES[name]
    (call, result), (second, late) = calls("Oslo"), calls("Rome")
    turns = [
        (assistant("Aye"), after_an_answer, user("And the weather?")),
        (call, after_a_call, result),
        (second, after_a_call, late, user("Hurry.")),
    ]
    if name != "llama-3":  # Its template refuses parallel calls.
        both, *results = calls("Bern", "Riga")
        turns.append((both, after_a_call, *results))
    for turn in turns:
        ours, theirs = bridge(name, client, *turn)
        assert ours == theirs


@pytest.mark.parametrize("name", FAMILIES)
def test_so_does_the_turn_after_a_cut_reply_but_for_an_eos_that_glms_template_never_writes(name):
    ours, theirs = bridge(name, client_of(name), assistant("Aye"), "", user("Go on."))
    if name.startswith("glm"):
        theirs.remove(family(name)[0].vocabulary.ids["<|endoftext|>"])
    assert ours == theirs
