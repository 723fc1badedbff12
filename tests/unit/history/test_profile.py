from dataclasses import replace

import pytest

from tests.unit.history.chats import TOOLS, assistant, calling, result, system, user
from tests.unit.history.models import (
    ALPACA,
    BAICHUAN,
    CHATML,
    GLM,
    MOVE_THEIR_TOOLS,
    OTHER_STOP,
    SPACED,
    TWO_CLOSERS,
    VICUNA,
    Model,
    each_shared_template,
    id_of,
    index,
    markers_in,
    shared,
)
from turnstile.history.profile import Marker
from turnstile.settings import ProfileSettings
from turnstile.templates import NO_TEMPLATE, SHIPPED

SHIPPED_CHATML = Model(SHIPPED["chatml"].read_text(), "<|im_end|>")
EOT = "<|endoftext|>"


def ends(profile):
    return {marker.text for marker in profile.end_of_turn}


def chatml_with(old, new):
    assert old in CHATML.source
    return replace(CHATML, source=CHATML.source.replace(old, new))


@pytest.mark.parametrize(
    ("model", "tokens", "texts", "closer", "keeps_eos"),
    [
        (CHATML, {"<|im_end|>"}, (), "<|im_end|>\n", True),
        (SHIPPED_CHATML, {"<|im_end|>"}, (), "<|im_end|>\n", True),
        (replace(CHATML, eos=EOT), {"<|im_end|>", EOT}, (), "<|im_end|>\n", False),
        (replace(CHATML, eos=EOT, missing=("<|im_end|>",)), {EOT}, ("<|im_end|>",), "<|im_end|>\n", False),
        (SPACED, {"</s>"}, (), " </s>", True),
        (VICUNA, {"</s>"}, (), "</s>", True),
        (GLM, {"<|user|>", "<|observation|>", EOT}, (), "", False),
        (BAICHUAN, {"<reserved_106>", "</s>"}, (), "", False),
        (ALPACA, {"</s>"}, ("\n\n### Instruction:", "\n### Instruction:"), "\n\n", False),
        (TWO_CLOSERS, {"<|over|>", EOT}, (), "<|said|><|over|>", False),
        (OTHER_STOP, {"<|return|>", EOT}, (), "<|end|>", False),
    ],
)
def test_each_class_of_template_gives_its_end_of_turn_and_closer(model, tokens, texts, closer, keeps_eos):
    profile = model.profile
    assert (profile.end.ids, profile.end.texts) == (set(map(id_of, tokens)), texts)
    assert (profile.closer, profile.keeps_eos, profile.doubts) == (closer, keeps_eos, ())


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        ("message.content", set()),
        ("message.content | trim", {"trims_replies"}),
        ("message.content.split('</think>')[-1]", {"drops_reasoning"}),
        ("(strftime_now('%F') if loop.first else '') ~ message.content", {"prints_date"}),
        ("('Knowledge to 2031.' if loop.first else '') ~ message.content", set()),
    ],
)
def test_a_template_that_rewrites_the_past_is_known_for_it(content, facts):
    profile = chatml_with('message.content or ""', content).profile
    assert {
        fact for fact in ("trims_replies", "drops_reasoning", "prints_date") if getattr(profile, fact)
    } == facts


def test_a_marker_that_ends_only_tool_calls_ends_a_turn_too():
    model = chatml_with(
        '{{- "<|im_end|>\\n" -}}', '{{- "<|eom_id|>" if message.tool_calls else "<|im_end|>" -}}'
    )
    assert ends(model.profile) == {"<|im_end|>", "<|eom_id|>"}


def test_template_arguments_get_their_own_answer():
    model = chatml_with('{{- "<|im_end|>\\n" -}}', '{{- "<|over|>" if terse else "<|im_end|>" -}}')
    assert [ends(model.derive({}, terse=terse)) for terse in (False, True)] == [{"<|im_end|>"}, {"<|over|>"}]


def test_every_file_adds_its_eos_and_is_named_as_the_source():
    eos = {"tokenizer": [id_of(EOT)], "config": [id_of("</s>")], "generation_config": [id_of(EOT), 2]}
    assert CHATML.derive(eos).end_of_turn == (
        Marker("<|im_end|>", 2, ("template", "generation_config")),
        Marker(EOT, id_of(EOT), ("tokenizer", "generation_config")),
        Marker("</s>", id_of("</s>"), ("config",)),
    )


@pytest.mark.parametrize(
    ("model", "eos", "doubt", "tokens"),
    [
        (Model("{{ raise_exception('no') }}", EOT), {"tokenizer": [0]}, "could not be read", {EOT}),
        (Model("{{ messages[-1].content }}", EOT), {"tokenizer": [0]}, "could not be read", {EOT}),
        (Model("{{ messages | join(' ', 'content') }}", EOT), {}, "marks no end of a reply", set()),
        (CHATML, {"config": [1000]}, "id 1000 as EOS, which is no control token", {"<|im_end|>"}),
    ],
)
def test_what_cannot_be_told_is_said(model, eos, doubt, tokens):
    profile = model.derive(eos)
    (said,) = profile.doubts
    assert doubt in said
    assert ends(profile) == tokens


@pytest.mark.parametrize(
    ("model", "override", "closer", "keeps_eos", "changed"),
    [
        (CHATML, {"closer": "\n\n"}, "\n\n", False, {"closer"}),
        (VICUNA, {"keeps_eos": False}, "", False, {"closer", "keeps_eos"}),
        (BAICHUAN, {"keeps_eos": True}, "</s>", True, {"closer", "keeps_eos"}),
        (VICUNA, {"prints_date": True}, "</s>", True, {"prints_date"}),
    ],
)
def test_an_operator_can_override_a_fact_and_is_named_as_its_source(
    model, override, closer, keeps_eos, changed
):
    profile = model.overridden(**override).profile
    facts = {name: fact for name, fact in profile.as_dict().items() if isinstance(fact, dict)}
    assert (profile.closer, profile.keeps_eos) == (closer, keeps_eos)
    assert {name for name, fact in facts.items() if fact["source"] == "settings"} == changed
    assert {name: facts[name]["value"] for name in override} == override


def test_an_operators_end_of_turn_replaces_the_templates_and_the_configs_and_settles_the_doubt():
    model = Model("{{ raise_exception('no') }}", EOT).overridden(end_of_turn=["<|user|>", "\nEND"])
    profile = model.derive({"tokenizer": [id_of(EOT)], "config": [id_of("</s>")]})
    assert (profile.end.ids, profile.end.texts) == ({id_of("<|user|>"), id_of(EOT)}, ("\nEND",))
    assert profile.doubts == ()


def test_the_summary_names_the_ends_the_closer_and_the_rewrites():
    assert SPACED.profile.summary() == [
        f"A turn ends at '</s>' (id {id_of('</s>')}; template, tokenizer).",
        "History closes a reply with ' </s>': an EOS.",
        "The template trims replies.",
    ]


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
            "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n",
        ),
        ("vicuna", "<s>S USER: Q ASSISTANT: A</s>USER: R ASSISTANT:"),
        ("baichuan2", "S<reserved_106>Q<reserved_107>A<reserved_106>R<reserved_107>"),
        (
            "alpaca",
            "<s>S\n\n### Instruction:\nQ\n\n### Response:\nA\n\n### Instruction:\nR\n\n### Response:\n",
        ),
    ],
)
def test_a_shipped_template_lays_out_a_chat_and_is_offered_by_name(name, prompt):
    model = Model(SHIPPED[name].read_text(), "</s>")
    assert model.render([system("S"), user("Q"), assistant("A"), user("R")]) == prompt
    assert model.render([user("Q"), assistant("A")], continue_final_message=True).endswith("A")
    assert name in NO_TEMPLATE


@pytest.mark.parametrize("model", [VICUNA, BAICHUAN, ALPACA])
def test_a_shipped_template_refuses_a_role_that_it_has_no_place_for(model):
    with pytest.raises(Exception, match="no place for a message from tool"):
        model.render([user("Q"), calling(), result("R")], tools=TOOLS)


@pytest.mark.parametrize(
    ("model", "preamble"),
    [
        (VICUNA, "A chat between a curious user and"),
        (ALPACA, "Below is an instruction that describes a task."),
    ],
)
def test_a_shipped_template_opens_with_its_preamble_unless_a_system_message_comes_first(model, preamble):
    assert model.render([user("Q")]).startswith(f"<s>{preamble}")
    assert preamble not in model.render([system("S"), user("Q")])


def test_the_shipped_chatml_takes_any_role():
    assert SHIPPED_CHATML.render([{"role": "critic", "content": "C"}]).startswith("<|im_start|>critic\nC")


@pytest.mark.parametrize("name", ["boundaries", "mends", "doubts"])
def test_the_profiles_lists_cannot_be_overridden(name):
    with pytest.raises(ValueError, match=name):
        ProfileSettings(**{name: []})


TOOL_CALL_STOPS = {"glm4_5": {"<|observation|>"}, "gpt_oss": {"<|call|>"}}
# The index measured only reasoning that stands in a reply's text.
DROPS_THE_REASONING_FIELD = {"gpt_oss"}


def stop_and_closer(entry):
    """By the folder's README, from the strings that were measured on the template."""
    after, last = entry["after_reply"], entry["after_last_reply"]
    match entry["end_class"]:
        case "plain_text":
            return after.partition(" 2]")[0].rstrip(), after.removesuffix(after.lstrip())
        case "next_turn_opener" | "eos_not_stored":
            return markers_in(after)[0], after.removesuffix(after.lstrip())
        case "stop_differs_from_stored":
            return markers_in(last)[0], markers_in(after)[0]
        case "several_closers":
            return markers_in(last)[-1], last
    terminator = markers_in(after)[0]
    return terminator, after.removesuffix(after.partition(terminator)[2].lstrip())


@each_shared_template
def test_a_real_template_gives_the_facts_measured_on_it(name):
    entry, model = index()[name], shared(name)
    profile, (stop, closer) = model.profile, stop_and_closer(entry)
    tokens = {stop, model.eos} - ({stop} if entry["end_class"] == "plain_text" else set())

    assert profile.end.ids == set(map(id_of, tokens | TOOL_CALL_STOPS.get(name, set())))
    assert profile.end.texts[:1] == (() if stop in tokens else (stop,))
    assert (profile.closer, profile.keeps_eos) == (closer, model.eos in closer)
    assert ["`sampled` falls back" in doubt for doubt in profile.doubts] == [True] * (
        name in MOVE_THEIR_TOOLS
    )
    assert profile.trims_replies == entry["trims_reply"]
    assert profile.drops_reasoning == (entry["drops_reasoning"] or name in DROPS_THE_REASONING_FIELD)
    assert profile.prints_date == entry["uses_date"]


@each_shared_template
@pytest.mark.parametrize("eos", [[], [0]], ids=["no EOS", "wrong EOS"])
def test_a_real_template_needs_no_help_from_the_eos(name, eos):
    stop, closer = stop_and_closer(index()[name])
    profile = shared(name).derive({"tokenizer": eos})
    assert (profile.end_of_turn[0].text, profile.closer) == (stop, closer)
    assert profile.end.ids >= set(eos)


@each_shared_template
def test_a_marker_that_the_vocabulary_lacks_ends_the_turn_as_text(name):
    stop, closer = stop_and_closer(index()[name])
    model = shared(name)
    profile = replace(model, missing=tuple(model.vocabulary.special.values())).derive({})
    assert stop in profile.end.texts
    assert (profile.end.ids, profile.closer) == (set(), closer)


@pytest.mark.skipif("llama3_1" not in index(), reason="the real templates are absent")
def test_a_real_templates_built_in_tools_bring_their_own_stop():
    assert ends(shared("llama3_1").derive({}, builtin_tools=["search"])) == {"<|eot_id|>", "<|eom_id|>"}
