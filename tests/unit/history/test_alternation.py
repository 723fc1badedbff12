"""A reply that was cut before its first token leaves a question that follows no reply."""

import asyncio

import pytest

from tests.unit.history.chats import assistant, user
from tests.unit.history.checkpoints import Checkpoint
from tests.unit.history.clients import POLICIES, Client, calls, developer
from tests.unit.history.forms import ALTERNATING, BRACKETS, OPENERS, TAKE_TURNS, THINKER, form
from turnstile.history.messages import joined
from turnstile.history.prompt import build

EMPTY_REPLY = form(
    "{{ '<|user|>%s<|assistant|>' % m.content if m.role == 'user' else m.content ~ '</s>' }}", ""
)
BY_POSITION = form("{{ loop.cycle('<|user|>', '<|assistant|>') ~ m.content }}</s>", "<|assistant|>")
LOSES_ONE = form(
    "{% if loop.last or loop.nextitem.role != m.role %}<|{{ m.role }}|>{{ m.content }}</s>{% endif %}",
    "<|assistant|>",
)
GLUES = form(
    "{{ '<|%s|>' % m.role if loop.changed(m.role) }}{{ m.content }}{{ '</s>' if m.role == 'assistant' }}",
    "<|assistant|>",
)
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def text(words):
    return {"type": "text", "text": words}


def second_prompt(checkpoint, policy, first, reply, second):
    client = Client(checkpoint, *policy)
    client.ask(*first)
    client.answer(reply, reply["content"] or '[CALL]{"city": "Oslo"}', "</s>")
    prompt = client.ask(*second)
    assert client.prompt.fallback is None
    return prompt


@pytest.mark.parametrize("policy", POLICIES, ids="-".join)
@pytest.mark.parametrize("checkpoint", [ALTERNATING, EMPTY_REPLY, BY_POSITION, LOSES_ONE, GLUES])
def test_questions_in_a_row_become_one_where_the_template_cannot_render_them(checkpoint, policy):
    apart = [user("P"), user("Q")], assistant("A"), [user("R"), user("S"), user("T")]
    together = [user("P\n\nQ")], assistant("A"), [user("R\n\nS\n\nT")]
    assert second_prompt(checkpoint, policy, *apart) == second_prompt(checkpoint, policy, *together)
    assert "two questions in a row" in checkpoint.profile.as_dict()["mends"]


@pytest.mark.parametrize("checkpoint", [THINKER, OPENERS, BRACKETS])
def test_questions_in_a_row_stay_apart_where_the_template_renders_them(checkpoint):
    client = Client(checkpoint)
    assert client.ask(user("P"), user("Q"), *calls("Oslo"), user("R"), user("S")) == client.stock()
    assert (client.prompt.text, checkpoint.profile.alternation.mends) == (None, [])


@pytest.mark.parametrize("policy", POLICIES, ids="-".join)
def test_a_question_after_results_is_rendered_as_if_the_template_allowed_it(policy):
    reply, result = calls("Oslo")
    conversation = [user("Q")], reply, [result, user("R")]
    assert second_prompt(ALTERNATING, policy, *conversation) == second_prompt(BRACKETS, policy, *conversation)


def test_a_generation_prompt_that_is_always_appended_is_removed_with_the_filler():
    source = f"{TAKE_TURNS}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{{{ m.content }}}}</s>{{% endfor %}}"
    prompt = Client(Checkpoint(source + "<|assistant|>")).ask(user("Q"), *calls("Oslo"), user("R"))
    assert prompt.endswith("Rain in Oslo</s><|user|>R</s><|assistant|>")


def test_a_prompt_that_is_not_built_from_text_has_the_question_in_the_last_result():
    client, (reply, *results) = Client(ALTERNATING), calls("Oslo", "Rome")
    client.ask(user("Q"), reply, *results, user("R"), user("S"))
    assert [message["content"] for message in client.prompt.messages] == [
        "Q",
        None,
        "Rain in Oslo",
        "Rain in Rome\n\nR\n\nS",
    ]


@pytest.mark.parametrize(
    ("before", "ending"),
    [([], "[RULE]Rule[/RULE][INST]Q\n\nR[/INST]"), (calls("Oslo"), "[/RESULT][INST]R[/INST]")],
)
def test_messages_are_joined_even_across_an_instruction(before, ending):
    prompt = Client(ALTERNATING).ask(user("Q"), *before, developer("Rule"), user("R"))
    assert prompt.startswith("[RULE]Rule")
    assert prompt.endswith(ending)


@pytest.mark.parametrize(
    ("first", "second", "content"),
    [
        ("Q", [text("R"), IMAGE], [text("Q\n\nR"), IMAGE]),
        ([IMAGE, text("Q")], "R", [IMAGE, text("Q\n\nR")]),
        ([text("Q"), IMAGE], [IMAGE], [text("Q"), IMAGE, IMAGE]),
        ([], "R", [text("R")]),
    ],
)
def test_joining_keeps_every_part(first, second, content):
    assert joined(user(first), user(second)) == user(content)


def test_a_prompt_with_media_is_left_to_vllm_with_the_question_in_the_last_result():
    messages, client = [user([text("Q"), IMAGE]), *calls("Oslo"), user("R")], Client(ALTERNATING)
    prompt = asyncio.run(build(messages, client.policy, ALTERNATING.profile, client))
    assert (prompt.text, prompt.messages[-1]["content"]) == (None, "Rain in Oslo\n\nR")
