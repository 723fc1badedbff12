from dataclasses import replace

import pytest

from tests.unit.history.chats import TOOLS, Chat, assistant, calling, result, sampling, user
from tests.unit.history.models import (
    ALPACA,
    BAICHUAN,
    CHATML,
    GLM,
    OTHER_STOP,
    SPACED,
    TWO_CLOSERS,
    VICUNA,
    encode,
)
from turnstile.history.policy import Fallback
from turnstile.history.prompt import repair
from turnstile.history.truncation import Window

IM_END = "<|im_end|>"
NEXT = "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n"
BAICHUAN_NEXT, GLM_NEXT = "<reserved_106>R<reserved_107>", "<|user|>\nR<|assistant|>\n"

TABLE = [
    ("template", CHATML, IM_END, "A<|im_end|>\n" + NEXT),
    ("template", CHATML, "STOP", "A<|im_end|>\n" + NEXT),
    ("template", BAICHUAN, "</s>", "A" + BAICHUAN_NEXT),
    ("template", GLM, "<|user|>", "A" + GLM_NEXT),
    ("template", GLM, "<|endoftext|>", "A" + GLM_NEXT),
    (
        "template",
        OTHER_STOP,
        "<|return|>",
        "A<|end|><|start|>user<|message|>R<|end|><|start|>assistant<|message|>",
    ),
    ("keep", CHATML, IM_END, "A<|im_end|>\n" + NEXT),
    ("keep", CHATML, "STOP", "ASTOP<|im_end|>\n" + NEXT),
    ("keep", BAICHUAN, "</s>", "A" + BAICHUAN_NEXT),
    ("keep", GLM, "<|user|>", "A" + GLM_NEXT),
    ("keep", ALPACA, "\n\n### Instruction:", "A\n\n### Instruction:\nR\n\n### Response:\n"),
    ("drop", CHATML, IM_END, "A\n" + NEXT),
    ("drop", CHATML, "STOP", "A\n" + NEXT),
    ("drop", BAICHUAN, "</s>", "A" + BAICHUAN_NEXT),
    ("drop", GLM, "<|user|>", "A" + GLM_NEXT),
]


@pytest.mark.parametrize(
    ("tokens", "stop_words", "model", "ending", "held"),
    [("canonical", *row) for row in TABLE] + [("sampled", *row) for row in TABLE if row[0] != "drop"],
)
@pytest.mark.parametrize("named", [False, True], ids=["", "the caller names the marker"])
def test_history_holds_what_the_policy_says(tokens, stop_words, model, ending, held, named):
    chat = Chat(model, stop_words, tokens)
    chat.ask(user("Q"))
    first = chat.text
    assert chat.answer(sampling("A", ending), stop=[ending if named else "STOP"]) == "A"
    chat.ask(user("R"))
    assert (chat.text, chat.prompt.fallback) == (first + held, None)


@pytest.mark.parametrize("tokens", ["canonical", "sampled"])
@pytest.mark.parametrize("stop_words", ["template", "keep"])
@pytest.mark.parametrize(
    ("stop", "held"), [("STOP", "ASTOP"), (IM_END, "A"), ("<|endoftext|>", "A"), ("OP<|im_end|>", "ASTOP")]
)
def test_a_stop_that_was_shown_stands_once(tokens, stop_words, stop, held):
    chat = Chat(CHATML, stop_words, tokens)
    chat.ask(user("Q"))
    chat.answer(sampling(*held, stop if stop.startswith("<") else IM_END), stop=[stop], include=True)
    chat.ask(user("R"))
    assert chat.text.endswith(f"assistant\n{held}<|im_end|>\n{NEXT}")


@pytest.mark.parametrize(
    ("model", "content", "repaired", "count"),
    [
        (BAICHUAN, "A film.</s>", "A film.", 1),
        (CHATML, "A<|im_end|>", "A", 1),
        (CHATML, "A <|im_end|>\n<|endoftext|>\n", "A ", 2),
        (GLM, "A<|user|>\n", "A", 1),
        (TWO_CLOSERS, "A<|said|><|over|>", "A", 2),
        (ALPACA, "A\n\n### Instruction:\n", "A", 1),
        (CHATML, "It ends with <|im_end|>, once.\n", "It ends with <|im_end|>, once.\n", 0),
        (CHATML, "A<|im_start|>", "A<|im_start|>", 0),
        (CHATML, None, None, 0),
        (
            CHATML,
            [{"type": "text", "text": "A</s>"}, {"type": "text", "text": "B</s>"}],
            [{"type": "text", "text": "A</s>"}, {"type": "text", "text": "B"}],
            1,
        ),
    ],
)
def test_only_markers_that_end_a_reply_are_repaired(model, content, repaired, count):
    question = user("Q<|im_end|></s>")
    assert repair([question, assistant(content)], model.profile) == ([question, assistant(repaired)], count)


@pytest.mark.parametrize("tokens", ["canonical", "sampled"])
@pytest.mark.parametrize(
    ("pieces", "stops"),
    [
        (["Act. ", "Observation", ":"], {"stop": ["Observation:"]}),
        (["Act.", " Observation", ":\\"], {"stop": ["Observation:"]}),
        (["Act. Observation", ":"], {"stop_ids": [":"]}),
        (["Act. Observation", ":", IM_END], {"stop": [":<|im_end|>"]}),
    ],
)
def test_keep_restores_the_stop_word_of_every_earlier_turn(tokens, pieces, stops):
    chat = Chat(CHATML, "keep", tokens)
    for question in "QRS":
        chat.ask(user(question))
        assert ":" not in chat.answer(sampling(*pieces), **stops)
    chat.ask(user("T"))
    assert (chat.text.count("assistant\nAct. Observation:<|im_end|>"), chat.prompt.fallback) == (3, None)


@pytest.mark.parametrize(
    ("model", "stop_words", "messages", "ending"),
    [
        (CHATML, "drop", [assistant(""), user("R")], "Q<|im_end|>\n<|im_start|>assistant\n\n" + NEXT),
        (CHATML, "drop", [assistant("a<|im_end|>b"), user("R")], "a<|im_end|>b\n" + NEXT),
        (
            CHATML,
            "drop",
            [assistant("A"), assistant("B")],
            "A\n<|im_start|>assistant\nB\n<|im_start|>assistant\n",
        ),
        (
            CHATML,
            "drop",
            [calling(), result("Rain")],
            "</tool_call>\n<|im_start|>tool\nRain<|im_end|>\n<|im_start|>assistant\n",
        ),
        (VICUNA, "drop", [assistant("A"), user("R")], "ASSISTANT: AUSER: R ASSISTANT:"),
        (SPACED, "drop", [assistant(" A\n"), user("R")], "[/INST] A [INST] R [/INST]"),
        (VICUNA.overridden(keeps_eos=False), "template", [assistant("A"), user("R")], " AUSER: R ASSISTANT:"),
        (
            BAICHUAN.overridden(keeps_eos=True),
            "template",
            [assistant("A</s>"), user("R")],
            ">A</s>" + BAICHUAN_NEXT,
        ),
        (CHATML.overridden(closer="</s>"), "template", [assistant("A"), user("R")], "\nA</s>" + NEXT),
        (
            ALPACA.overridden(closer="\n"),
            "template",
            [assistant("A"), user("R")],
            "\nA\n### Instruction:\nR\n\n### Response:\n",
        ),
        (
            ALPACA.overridden(keeps_eos=True),
            "template",
            [assistant("A"), user("R")],
            "\nA</s>\n\n### Instruction:\nR\n\n### Response:\n",
        ),
    ],
)
def test_another_closer_replaces_only_the_one_that_closes_a_reply(model, stop_words, messages, ending):
    chat = Chat(model, stop_words)
    chat.ask(user("Q"), *messages)
    assert chat.text.endswith(ending)
    assert chat.prompt.fallback is None


@pytest.mark.parametrize(
    "policy",
    [("template", "canonical"), ("keep", "canonical"), ("drop", "canonical"), ("template", "sampled")],
)
@pytest.mark.parametrize("prefill", ["Once", "Once<|im_end|>"])
def test_a_reply_that_is_being_continued_stays_open(policy, prefill):
    chat = Chat(CHATML, *policy)
    chat.ask(user("Q"))
    chat.answer(sampling("A", IM_END))
    chat.ask(user("R"), assistant(prefill), continue_final_message=True)
    assert chat.text.endswith(NEXT + "Once")
    assert chat.prompt.fallback is None


def sampled_chat(*pieces, model=CHATML, **options):
    chat = Chat(model, tokens="sampled")
    first = chat.ask(user("Q"))
    chat.answer(sampling(*pieces), **options)
    return chat, first


@pytest.mark.parametrize(
    ("pieces", "options", "held"),
    [
        (["hel", "lo", IM_END], {}, ["hel", "lo"]),
        (["hel", "lo"], {}, ["hel", "lo"]),
        (["hel", "lo", " world"], {"stop": ["rld"]}, ["hel", "lo", " wo"]),
        (["hel", "lo", IM_END], {"include": True, "shows_special": True}, ["hel", "lo"]),
        (["<think>", "hm", "</think>", "A", IM_END], {"parsed": assistant("A")}, ["<think>hm</think>A"]),
    ],
    ids=["end of turn", "length", "stop inside a token", "marker shown", "reasoning"],
)
def test_sampled_holds_the_ids_as_they_were_sampled(pieces, options, held):
    chat, first = sampled_chat(*pieces, **options)
    assert sampling("hel", "lo") != encode("hello")
    assert chat.ask(user("R")) == first + sampling(*held, "<|im_end|>\n" + NEXT)


@pytest.mark.parametrize(
    ("model", "pieces", "held"),
    [
        (SPACED, [" A", "</s>"], " A</s>[INST] R [/INST]"),
        (SPACED, [" A"], " A </s>[INST] R [/INST]"),
        (TWO_CLOSERS, ["A", "<|said|>", "<|over|>"], "A<|said|><|over|><|user|>R<|over|><|assistant|>"),
        (TWO_CLOSERS, ["A", "<|said|>"], "A<|said|><|over|><|user|>R<|over|><|assistant|>"),
        (TWO_CLOSERS, ["A", "<|said|>", "<|endoftext|>"], "A<|said|><|over|><|user|>R<|over|><|assistant|>"),
        (TWO_CLOSERS, ["A"], "A<|said|><|over|><|user|>R<|over|><|assistant|>"),
    ],
)
def test_sampled_adds_the_part_of_the_closer_that_the_model_did_not_reach(model, pieces, held):
    chat, first = sampled_chat(*pieces, model=model)
    assert chat.ask(user("R")) == first + encode(held)


@pytest.mark.parametrize(
    ("model", "end", "rest"),
    [
        (CHATML, IM_END, "\n<|im_start|>tool\nRain<|im_end|>\n<|im_start|>assistant\n"),
        (GLM, "<|observation|>", "\nRain<|assistant|>\n"),
    ],
)
def test_sampled_goes_on_through_a_tool_call_and_its_result(model, end, rest):
    pieces = ["<tool_call>", "\n", '{"city" :"Oslo"}', "</tool_call>", end]
    chat, first = sampled_chat(*pieces, model=model, parsed=calling())
    assert chat.ask(result("Rain")) == first + sampling(*pieces, rest)


def test_sampled_continues_a_cut_reply_from_its_ids_and_remembers_both_parts():
    chat, first = sampled_chat("hel", "lo")
    assert chat.ask(continue_final_message=True) == first + sampling("hel", "lo")
    chat.answer(sampling(" wor", "ld", IM_END))
    assert chat.ask(user("R")) == first + sampling("hel", "lo", " wor", "ld", "<|im_end|>\n" + NEXT)


@pytest.mark.parametrize(
    ("edit", "fallback"),
    [
        (lambda messages: [*messages[:2], user("Other")], None),
        (lambda messages: [*messages[:3], assistant("Edited"), user("S")], Fallback.NO_NOTE),
        (lambda messages: [*messages[:2], user("Other"), messages[3], user("S")], Fallback.NO_NOTE),
    ],
    ids=["regenerated", "reply edited", "question edited"],
)
def test_an_edit_branches_from_the_last_turn_that_still_matches(edit, fallback):
    chat, first = sampled_chat("hel", "lo", IM_END)
    chat.ask(user("R"))
    chat.answer(sampling("wor", "ld", IM_END))
    chat.messages = edit(chat.messages)
    rest = CHATML.render(chat.messages).partition("hello")[2]
    assert chat.ask() == first + sampling("hel", "lo", rest)
    assert chat.prompt.fallback is fallback


@pytest.mark.parametrize(
    ("mishap", "fallback"),
    [
        (lambda chat: chat.notes.notes.clear(), Fallback.NO_NOTE),
        (lambda chat: chat.notes.tokens.clear(), Fallback.NO_NOTE),
        (lambda chat: chat.arguments.update(tools=TOOLS), Fallback.CHANGED),
    ],
    ids=["note expired", "ids expired", "tools changed"],
)
def test_ids_that_cannot_be_used_give_the_canonical_prompt_and_a_reason(mishap, fallback):
    chat, _ = sampled_chat("hel", "lo", IM_END)
    mishap(chat)
    assert chat.ask(user("R")) == encode(CHATML.render(chat.messages, **chat.arguments))
    assert chat.prompt.fallback is fallback


def test_a_template_that_hides_earlier_replies_cannot_be_extended():
    model = replace(CHATML, source=CHATML.source.replace("in messages", "in messages[-1:]"))
    chat, _ = sampled_chat("hel", "lo", IM_END, model=model)
    assert (chat.ask(user("R")), chat.prompt.fallback) == (encode(NEXT), Fallback.TEMPLATE)


def test_keep_without_a_note_gives_the_templates_prompt_and_a_reason():
    chat = Chat(CHATML, "keep")
    assert chat.ask(user("Q"), assistant("A"), user("R")) == encode(CHATML.render(chat.messages))
    assert chat.prompt.fallback is Fallback.NO_NOTE


def test_sampled_starts_afresh_when_it_overflows_and_then_extends_the_shorter_prompt():
    chat, window, fallbacks, last = Chat(CHATML, tokens="sampled"), Window(400, 50), [], []
    for turn in range(30):
        dropped = turn and chat.prompt.dropped
        ids = chat.ask(user(f"Question {turn}"), window=window)
        fallbacks.append(chat.prompt.fallback)
        assert len(ids) <= window.room
        assert chat.prompt.fallback or (ids[: len(last)], chat.prompt.dropped) == (last, dropped)
        chat.answer(reply := sampling("hel", "lo", IM_END))
        last = ids + reply
    assert set(fallbacks) == {None, Fallback.TRUNCATED}
    assert fallbacks.count(Fallback.TRUNCATED) <= 5
