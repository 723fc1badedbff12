"""A profile states only what is true of its template. Each small template here invites one mistake."""

from dataclasses import replace

import pytest

from tests.unit.history.chats import TOOLS, assistant, system, user
from tests.unit.history.checkpoints import OTHER_EOS
from tests.unit.history.clients import Client, calls, developer
from tests.unit.history.forms import BRACKETS, CHANNELS, NESTED, ONE_TURN, OPENERS, SEPARATED, THINKER, form
from turnstile.history.policy import Fallback


def ends(profile):
    return {marker.text for marker in profile.end_of_turn} - {OTHER_EOS}


def edited(checkpoint, old, new):
    assert old in checkpoint.source
    return replace(checkpoint, source=checkpoint.source.replace(old, new))


def always_prompting(checkpoint):
    return edited(checkpoint, "if add_generation_prompt", "if true")


def chatml(content, prompt="", **fields):
    return form(
        f"<|im_start|>{{{{ m.role }}}}\n{content}<|im_end|>", f"<|im_start|>assistant\n{prompt}", **fields
    )


HEADERS = form(
    "<|head|>{{ m.role }}<|body|>{{ m.content }}{{ calls | join }}<|eot|>", "<|head|>assistant<|body|>"
)
ROLE_TOKENS = form("<|turn|><|{{ m.role }}|>{{ m.content }}<|eot|>", "<|turn|><|assistant|>")
NEEDS_REASONING = chatml(
    "{{ raise_exception('No reasoning') if m.role == 'assistant' and m.reasoning is not string }}"
    "{{ '<think>' ~ m.reasoning ~ '</think>' if m.role == 'assistant' }}{{ m.content }}"
)


@pytest.mark.parametrize(
    ("checkpoint", "marker"),
    [
        (SEPARATED, "<|sep|>\n"),
        (CHANNELS, "<|end|>"),
        (always_prompting(CHANNELS), "<|end|>"),
        (edited(CHANNELS, "if m.reasoning", "if m.reasoning and loop.last"), "<|end|>"),
        (edited(CHANNELS, "if m.reasoning", "if m.thinking"), "<|end|>"),
        (chatml("{{ m.content.replace('</think>', '<|im_end|>') }}"), "<|im_end|>"),
        (chatml("{{ m.content }}{{ calls | join('<|im_end|>') }}"), "<|im_end|>"),
        (chatml("{{ m.content }}{{ '<|im_end|>' if m.content and calls }}{{ calls | join }}"), "<|im_end|>"),
        (edited(HEADERS, "<|head|>assistant", "<|head|>analysis"), "<|eot|>"),
        (edited(SEPARATED, "in messages", "in messages if m.role != 'tool'"), "<|sep|>\n"),
    ],
    ids=[
        "before a call",
        "after reasoning",
        "always prompts",
        "only in the last reply",
        "reasoning that vLLM cannot pass",
        "after reasoning as text",
        "between calls",
        "after text before a call",
        "the prompt opens another message",
        "before a call whose result is left out",
    ],
)
def test_a_marker_that_also_stands_inside_a_reply_ends_no_turn_and_is_warned_of(checkpoint, marker):
    (doubt,) = checkpoint.profile.doubts
    assert ends(checkpoint.profile) == set()
    assert repr(marker) in doubt
    assert checkpoint.profile.closer == marker

    client = Client(checkpoint)
    client.ask(user("Q"))
    pieces = ["A", marker, "B", OTHER_EOS]
    assert client.answer(assistant("AB"), *pieces) == checkpoint.encode("".join(pieces))


@pytest.mark.parametrize(
    ("eos", "overrides", "stops", "warned"),
    [
        ({"config": ["<|end|>"]}, {}, False, True),
        ({"generation_config": ["<|end|>"]}, {}, True, False),
        ({}, {"end_of_turn": ["<|end|>"]}, True, False),
    ],
    ids=["a file that vLLM ignores", "a file that vLLM reads", "the operator"],
)
def test_such_a_marker_ends_a_turn_only_if_stock_stops_there_or_the_operator_says_so(
    eos, overrides, stops, warned
):
    profile = CHANNELS.derive(eos, **overrides)
    assert ("<|end|>" in ends(profile), bool(profile.doubts)) == (stops, warned)


@pytest.mark.parametrize(
    ("checkpoint", "stops", "closer"),
    [
        (always_prompting(HEADERS), {"<|eot|>"}, "<|eot|>"),
        (always_prompting(edited(HEADERS, "{% for m", "Be kind.<|eot|>{% for m")), {"<|eot|>"}, "<|eot|>"),
        (always_prompting(HEADERS).naming("<|head|>"), {"<|eot|>", "<|head|>"}, "<|eot|>"),
        (always_prompting(OPENERS), {"<|user|>", "<|observation|>"}, ""),
        (always_prompting(NESTED), {"<|over|>"}, "<|close|>message<|sep|><|over|>"),
        (always_prompting(ONE_TURN), {"<turn|>", "<|result>"}, "<turn|>"),
        (OPENERS.naming("<|user|>", "<|observation|>"), {"<|user|>", "<|observation|>"}, ""),
        (NEEDS_REASONING, {"<|im_end|>"}, "<|im_end|>"),
        (chatml("{{ calls | join ~ '<|im_end|>' if calls }}{{ m.content }}"), {"<|im_end|>"}, "<|im_end|>"),
        (
            form(
                "{{ m.role }}: {{ m.content }}{{ '</s>' if m.role == 'assistant' }}",
                "assistant:",
                start="</s>",
            ).naming("</s>"),
            {"</s>"},
            "</s>",
        ),
        (always_prompting(edited(HEADERS, "{% for m", "Be kind.{% for m")), {"<|eot|>"}, "<|eot|>"),
        (always_prompting(edited(ROLE_TOKENS, "{% for m", "Be kind.{% for m")), {"<|eot|>"}, "<|eot|>"),
        (always_prompting(edited(ROLE_TOKENS, "<|eot|>", "")).naming("<|turn|>"), {"<|turn|>"}, ""),
        (edited(ROLE_TOKENS, "{% for m", "<|turn|><|system|><|eot|>{% for m"), {"<|eot|>"}, "<|eot|>"),
        (
            form("<|turn|>{{ m.role }}\n{{ m.content }}\n", "<|turn|>assistant\n", start="Be kind.\n"),
            {"<|turn|>"},
            "\n",
        ),
        (
            form(
                "{{ m.content }}{{ '<|user|>' if m.role == 'assistant' else '<|assistant|>' }}",
                "",
                start="<|user|>",
            ).naming("<|user|>"),
            {"<|user|>"},
            "",
        ),
        (form("<|{{ m.role }}|>{{ [m.content] }}", "<|assistant|>"), {"<|user|>"}, "']"),
        (form('{{ m.role }}: "{{ m.content }}"\n', 'assistant: "'), {'"\nuser: "'}, ""),
    ],
    ids=[
        "always prompts",
        "always prompts, with a preamble",
        "always prompts, and the opener is an EOS",
        "always prompts, with no terminator",
        "always prompts, with a long closer",
        "always prompts, with an end for calls",
        "the openers are an EOS",
        "refuses a reply with no reasoning",
        "stores text after the calls",
        "the BOS is the EOS",
        "always prompts, with an unclosed preamble",
        "the same, with a token for each role",
        "always prompts, and only an opener that is an EOS",
        "an empty system message",
        "only an opener, after a preamble",
        "opens the next question at once",
        "punctuation before the opener",
        "punctuation and plain text",
    ],
)
def test_the_true_end_is_found(checkpoint, stops, closer):
    profile = checkpoint.profile
    assert (ends(profile), profile.closer, profile.doubts) == (stops, closer, ())


@pytest.mark.parametrize(
    ("checkpoint", "drops"),
    [
        (THINKER, True),
        (chatml("{{ m.reasoning if calls }}{{ m.content }}{{ calls | join }}"), True),
        (chatml("{{ m.reasoning if loop.revindex < 3 }}{{ m.content }}"), True),
        (chatml("{{ m.content }}", "<think>"), True),
        (chatml("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"), True),
        (chatml("{{ m.content.split('[/THINK]')[-1] }}{# [THINK] #}"), True),
        (chatml("{{ m.content }}{# [THINK] [/THINK] #}"), False),
        (chatml("{{ m.content }}"), False),
        (CHANNELS, False),
        (NEEDS_REASONING, False),
    ],
    ids=[
        "kept in the last reply",
        "kept with calls",
        "kept for one turn",
        "opened by the prompt",
        "left empty",
        "between other tags",
        "kept between other tags",
        "unknown",
        "kept",
        "demanded",
    ],
)
def test_reasoning_counts_as_dropped_however_it_comes(checkpoint, drops):
    assert checkpoint.profile.drops_reasoning == drops


@pytest.mark.parametrize(
    ("checkpoint", "messages", "held"),
    [
        (OPENERS.naming("<|user|>"), [assistant("A"), user("R")], "A<|user|>R"),
        (
            NESTED,
            [assistant("A"), user("R")],
            "A<|close|>message<|sep|><|open|>user<|sep|>R<|close|>message<|sep|><|over|>",
        ),
        (THINKER, [assistant("A"), developer("Rule"), user("R")], "A\n<|im_start|>user\nR<|im_end|>"),
        (THINKER, calls("<|im_end|>"), '{"city": "<|im_end|>"}</tool_call>\n<|im_start|>user'),
        (ONE_TURN, [*calls("Oslo"), assistant("A"), user("R")], "Q<turn|><|turn>assistant<|call>"),
        (ONE_TURN, [*calls("Oslo"), assistant("A"), user("R")], "A<|turn>user:R<turn|>"),
    ],
    ids=[
        "an opener stays",
        "a long closer",
        "a moved message",
        "a quoted terminator",
        "an open call",
        "its answer",
    ],
)
def test_drop_finds_the_terminator_of_each_reply(checkpoint, messages, held):
    client = Client(checkpoint, "drop")
    assert held in client.ask(user("Q"), *messages)
    assert client.prompt.fallback is None


def test_drop_falls_back_where_a_reply_is_closed_in_another_way():
    checkpoint = edited(HEADERS, "<|eot|>", "{{ '<|odd|>' if m.content.startswith('!') else '<|eot|>' }}")
    client = Client(checkpoint, "drop")
    assert client.ask(user("Q"), assistant("!A"), user("R")) == client.stock()
    assert client.prompt.fallback is Fallback.TEMPLATE


def test_a_policy_that_fails_its_check_is_warned_of():
    checkpoint = edited(
        HEADERS, "<|eot|>", "{{ '<|odd|>' if tools and m.role == 'assistant' else '<|eot|>' }}"
    )
    hides_results = edited(
        HEADERS, "{% for m", "{{ messages | selectattr('role', 'eq', 'tool') | join }}{% for m"
    )
    assert "`drop` falls back" in checkpoint.profile.doubts[0]
    assert "after them `sampled` falls back" in hides_results.profile.doubts[-1]
    assert "Where it does, `sampled` falls back" in BRACKETS.profile.doubts[0]


@pytest.mark.parametrize("content", [None, "", "Let me see."])
def test_sampled_leaves_a_turn_open_for_the_answer_to_a_result(content):
    client, (reply, *results) = Client(ONE_TURN, tokens="sampled"), calls("Oslo", "Rome", content=content)
    first, sampled = client.ask(user("Q")), f"{content or ''}<|call>both<call|><|result>"
    client.answer(reply, sampled)
    assert client.ask(*results) == f"{first}{sampled}Rain in Oslo<result|><|result>Rain in Rome<result|>"


def test_sampled_goes_on_after_a_call_that_is_a_message_of_its_own():
    client, (reply, result) = Client(SEPARATED, tokens="sampled"), calls("Oslo")
    client.ask(user("Q"))
    client.answer(reply, '<|sep|>\ncall<|role|>\n{"city": "Oslo"}', OTHER_EOS)
    assert (client.ask(result), client.prompt.fallback) == (client.stock(), None)


def test_sampled_gives_its_stand_in_the_reasoning_that_the_template_demands():
    client = Client(NEEDS_REASONING, tokens="sampled")
    client.ask(user("Q"))
    client.answer({**assistant("A"), "reasoning": "Hm"}, "<think>Hm</think>A<|im_end|>")
    assert (client.ask(user("R")), client.prompt.fallback) == (client.stock(), None)


@pytest.mark.parametrize("cut", ["", "<|close|>", "<|close|>mess", "<|close|>message<|sep|>"])
def test_sampled_completes_a_closer_wherever_it_was_cut(cut):
    client = Client(NESTED, tokens="sampled")
    client.ask(user("Q"))
    client.answer(assistant("A"), "A" + cut)
    assert (client.ask(user("R")), client.prompt.fallback) == (client.stock(), None)


@pytest.mark.parametrize("end", [[], [OTHER_EOS]], ids=["cut", "ended"])
def test_sampled_does_not_repeat_a_closer_that_ends_no_turn(end):
    client = Client(SEPARATED, tokens="sampled")
    client.ask(user("Q"))
    client.answer(assistant("A"), "A<|sep|>\n", *end)
    assert (client.ask(user("R")), client.prompt.fallback) == (client.stock(), None)


@pytest.mark.parametrize(
    ("content", "prompt", "moves"),
    [
        ("{{ documents | tojson if documents and loop.last }}{{ m.content }}", "", True),
        ("{{ 'Be kind. ' if loop.last }}{{ m.content }}", "", True),
        ("{{ m.content }}", "{{ documents | default('') | string }}", True),
        ("{{ documents | tojson if documents and loop.first }}{{ m.content }}", "", False),
        ("{{ loop.index }}. {{ m.content }}", "Here are my steps:", False),
    ],
    ids=["documents", "a default instruction", "documents at the end", "at the top", "a longer header"],
)
def test_sampled_repeats_nothing_that_moves_down_with_the_last_question(content, prompt, moves):
    client = Client(chatml(content, prompt), tokens="sampled", documents=[{"text": "A barn owl"}])
    client.ask(user("Q"))
    client.answer(assistant("A"), "A<|im_end|>")
    text = client.ask(user("R"))
    assert client.prompt.fallback is (Fallback.TEMPLATE if moves else None)
    assert text.count("owl") + text.count("kind") <= 1


LATE_SYSTEM = form(
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ '<|' ~ m.role ~ '|>' ~ m.content ~ '<|end|>' if m.role != 'system' }}",
    "<|assistant|>",
)


@pytest.mark.parametrize(
    ("checkpoint", "first", "new", "tools", "fallback"),
    [
        (THINKER, [], [developer("Rule")], None, Fallback.TEMPLATE),
        (THINKER, [], [developer("R")], None, Fallback.TEMPLATE),
        (THINKER, [], [system("Rule")], None, None),
        (THINKER, [developer("Rule")], [], TOOLS, None),
        (LATE_SYSTEM, [system("Rule")], [], None, Fallback.TEMPLATE),
        (LATE_SYSTEM, [], [], None, None),
        (BRACKETS, [], [], TOOLS, Fallback.TEMPLATE),
        (BRACKETS, [system("Rule")], [], None, None),
    ],
    ids=[
        "an instruction goes to the top",
        "even one that the question repeats",
        "an instruction stays in place",
        "an early instruction",
        "the system message moves down",
        "there is none to move",
        "the tools move down",
        "there are none to move",
    ],
)
def test_sampled_falls_back_if_new_messages_move_any_content(checkpoint, first, new, tools, fallback):
    client = Client(checkpoint, tokens="sampled", tools=tools)
    last = client.ask(*first, user("Q"))
    client.answer(assistant("A"), "A", OTHER_EOS)
    text = client.ask(*new, user("R"))
    assert client.prompt.fallback is fallback
    assert text == client.stock() if fallback else text.startswith(last + "A")
    assert client.renderings <= 3


def test_sampled_extends_the_prompt_that_it_fell_back_to():
    client, (reply, result) = Client(BRACKETS, tokens="sampled", tools=TOOLS), calls("Oslo")
    client.ask(user("Q"))
    client.answer(assistant("A"), "A</s>")
    last = client.ask(user("R"))
    client.answer(reply, "[CALL]as sampled</s>")
    assert client.ask(result) == last + "[CALL]as sampled</s>[RESULT]Rain in Oslo[/RESULT]"
