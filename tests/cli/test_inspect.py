import json
import re

import pytest

from tests.support.apis import ask, assistant, user
from tests.support.checkpoint import MODEL, tokenizer, write_checkpoint
from tests.support.script import say
from turnstile.cli.inspect.rehearsal import NEXT_QUESTION, QUESTION
from turnstile.history.profile import FACTS
from turnstile.templates import SHIPPED

IM_END = 2
CHATML = SHIPPED["chatml"].read_text()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def checkpoint(original, tmp_path):
    """Copies the checkpoint with the wrong EOS, with `files` replaced or, by None, removed."""

    def make(files=None):
        files = files or {}
        for path in original.iterdir():
            if path.name not in files:
                (tmp_path / path.name).symlink_to(path)
        for name, content in files.items():
            if content is not None:
                (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return make


@pytest.fixture
def inspect(turnstile):
    def run(*words):
        ran = turnstile("inspect", *words, "--json")
        assert ran.status == 0, ran.err
        return json.loads(ran.out)

    return run


def history(take):
    """What stands between the first reply's start and the second question, by policy."""
    return {
        (after["stop_words"], after["tokens"]): re.search(
            f"Try.*(?={re.escape(NEXT_QUESTION)})", tokenizer().decode(after["ids"]), re.DOTALL
        )[0]
        for after in take["next_prompts"]
    }


def test_it_derives_the_profile_that_the_server_does(inspect, server):
    found, served = inspect(server.folder / "checkpoint"), server.http.get("/v1/turnstile/profile").json()
    for fact in ("end_of_turn", "doubts", *FACTS):
        assert found[fact] == served[fact]
    assert set(found["leftovers"]) == set(served["leftovers"])


def test_it_foretells_each_prompt_that_the_server_builds(inspect, server):
    conversation = inspect(server.folder / "checkpoint")["conversation"]
    assert [take["ended_by"] for take in conversation["takes"]] == ["<|im_end|>", "<|endoftext|>", "STOP"]
    for take in conversation["takes"]:
        for after in take["next_prompts"]:
            fields = {"stop": "STOP", "history": {key: after[key] for key in ("stop_words", "tokens")}}
            first, second = say(*take["sampled"]), say("<|im_end|>")
            shown = ask(server, "chat", first, messages=[user(QUESTION)], **fields).text
            ask(
                server,
                "chat",
                second,
                messages=[user(QUESTION), assistant(shown), user(NEXT_QUESTION)],
                **fields,
            )
            assert (server.given(first)["prompt"], shown) == (conversation["prompt"], take["shown"])
            assert server.given(second)["prompt"] == after["ids"]


def test_a_sound_hub_model_passes_strict_and_is_shown_token_by_token(turnstile):
    ran = turnstile("inspect", MODEL, "--strict")
    lines = [" ".join(line.split()) for line in ran.out.splitlines()]
    assert ran.status == 0
    for line in (
        "<|im_end|> 2 template, tokenizer, config, generation_config",
        "the model samples Try ·Par is . <|im_end|>",
        "the client sees 'Try Paris.'",
        r"template canonical 35 of 50 Try ·Paris . <|im_end|> \n",
        r"drop canonical 35 of 49 Try ·Paris . \n",
        r"keep sampled 39 of 53 Try ·Par is . ·ST OP <|im_end|> \n",
    ):
        assert line in lines


def test_the_report_explains_its_own_terms(turnstile, checkpoint):
    report = turnstile("inspect", checkpoint()).out
    assert "removed from a resent reply" in report
    assert "reusable: the next prompt's tokens" in report


def test_only_strict_fails_on_a_wrong_eos_and_the_advice_mends_it(turnstile, checkpoint):
    folder = checkpoint()
    lenient, strict = turnstile("inspect", folder), turnstile("inspect", folder, "--strict", "--json")
    assert lenient.status == 0
    assert "has 1 fault." in strict.complaint
    assert f"add {IM_END} to eos_token_id in generation_config.json" in json.loads(strict.out)["faults"][0]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, IM_END]}))
    assert turnstile("inspect", folder, "--strict").status == 0


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"chat_template.jinja": None}, "has no chat template"),
        ({"chat_template.jinja": "{{ raise_exception('Only poems') }}"}, "Only poems"),
        ({"chat_template.jinja": "{% for %}"}, "fails on a plain conversation"),
        ({"chat_template.jinja": CHATML.replace("<|im_end|>", "<|eot_id|>")}, "no token of this model's"),
        ({"generation_config.json": {"eos_token_id": [IM_END, 500]}}, "id 500 as EOS"),
    ],
)
def test_a_fault_is_named(turnstile, checkpoint, files, fault):
    ran = turnstile("inspect", checkpoint(files), "--strict")
    assert fault in " ".join(ran.out.split())
    assert "fault" in ran.complaint


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"model_type": "known_only_to_vllm", "eos_token_id": IM_END}},
        {"chat_template.jinja": None, "chat_template.json": {"chat_template": CHATML}},
        {"chat_template.jinja": CHATML.replace('(message.content or "")', "message.content[0].text")},
    ],
    ids=["unknown architecture", "a processor's template", "content in parts"],
)
def test_an_unusual_checkpoint_is_still_read(inspect, checkpoint, files):
    found = inspect(checkpoint(files | {"generation_config.json": {"eos_token_id": IM_END}}))
    assert (found["closer"]["value"], found["faults"]) == ("<|im_end|>\n", [])


def test_an_eos_that_the_template_omits_is_no_fault_and_never_kept(inspect, checkpoint):
    found = inspect(checkpoint(), "--chat-template", "baichuan2")
    (take,) = (take for take in found["conversation"]["takes"] if take["ended_by"] == "<|endoftext|>")
    assert set(history(take).values()) == {"Try Paris.<reserved_106>"}
    assert not found["faults"]
    assert "<reserved_106>" in found["warnings"][0]


def chatml(content):
    return (
        f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{content}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


THOUGHT = "{{ '<think>%s</think>' % m.reasoning_content if m.reasoning_content and loop.last }}"
CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments | tojson }}</tool_call>{% endfor %}"


def test_a_reasoning_turn_and_a_tool_turn_are_shown_where_the_template_has_them(
    turnstile, inspect, checkpoint
):
    folder, template = checkpoint(), chatml(THOUGHT + "{{ m.content }}" + CALLS)
    thinking, calling = inspect(folder, "--chat-template", template)["conversation"]["scenes"]
    assert tokenizer().decode(thinking["sampled"]) == "<think>Any will do.</think>Try Paris.<|im_end|>"
    assert tokenizer().decode(calling["sampled"]) == '<tool_call>{"of": "Norway"}</tool_call><|im_end|>'
    for after in thinking["next_prompts"]:
        assert ("Any will do." in tokenizer().decode(after["ids"])) == (after["tokens"] == "sampled")
    for after in calling["next_prompts"]:
        assert (after["fallback"], "tool\nOslo" in tokenizer().decode(after["ids"])) == (None, True)
    assert "If the reply holds a tool call" in turnstile("inspect", folder, "--chat-template", template).out
    assert inspect(folder, "--chat-template", "chatml")["conversation"]["scenes"] == []


def test_a_marker_inside_replies_is_never_advised_as_an_eos_and_is_warned_of_as_one(inspect, checkpoint):
    folder, template = checkpoint(), chatml("{{ m.content }}{{ '<|im_end|>' if m.tool_calls }}" + CALLS)
    found = inspect(folder, "--chat-template", template)
    (warning,) = found["warnings"]
    assert (found["faults"], "ends no turn" in warning) == ([], True)
    assert "Norway" in tokenizer().decode(found["conversation"]["scenes"][0]["sampled"])

    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": IM_END}))
    found = inspect(folder, "--chat-template", template)
    assert "generation_config names '<|im_end|>' as EOS, though" in found["warnings"][0]
    assert found["conversation"]["scenes"][0]["sampled"] == [IM_END]


def test_a_template_that_demands_reasoning_is_no_fault(inspect, checkpoint):
    demand = "{{ raise_exception('No reasoning') if m.role == 'assistant' and m.reasoning is undefined }}"
    folder = checkpoint({"generation_config.json": {"eos_token_id": IM_END}})
    found = inspect(folder, "--chat-template", chatml(demand + "{{ m.content }}"))
    assert (found["faults"], found["closer"]["value"]) == ([], "<|im_end|>")


def test_a_template_can_be_a_file_or_text_and_take_arguments(inspect, checkpoint):
    text = CHATML.replace('"<|im_end|>\\n"', "end")
    folder = checkpoint({"mine.jinja": text})
    for template in (text, folder / "mine.jinja"):
        found = inspect(
            folder, "--chat-template", template, "--default-chat-template-kwargs", '{"end": "</s>"}'
        )
        assert found["closer"]["value"] == "</s>"


def test_the_operators_corrections_apply(inspect, checkpoint, monkeypatch):
    monkeypatch.setenv("TURNSTILE_PROFILE__CLOSER", "</s>\n")
    found = inspect(checkpoint())
    assert found["closer"]["source"] == "settings"
    assert history(found["conversation"]["takes"][0])["template", "canonical"].startswith("Try Paris.</s>\n<")


def test_a_stop_is_shown_as_it_is_spelled_and_kept_only_by_keep(turnstile, inspect, checkpoint):
    folder, stop = checkpoint(), "[/INST]終"
    kept = history(inspect(folder, "--stop", stop)["conversation"]["takes"][-1])
    assert {policy[0] for policy, text in kept.items() if stop in text} == {"keep"}
    assert repr(stop) in turnstile("inspect", folder, "--stop", stop).out


@pytest.mark.parametrize(
    ("files", "words", "named"),
    [
        ({"config.json": None}, [], "has no config.json"),
        ({"config.json": "{"}, [], "config.json"),
        ({"tokenizer.json": "{"}, [], "tokenizer"),
        ({"tokenizer.json": None, "tokenizer_config.json": None}, [], "tokenizer"),
        ({"generation_config.json": {"eos_token_id": "</s>"}}, [], "eos_token_id"),
        ({}, ["--chat-template", "chatlm"], "chatml"),
        ({}, ["--default-chat-template-kwargs", "[]"], "JSON object"),
        ({}, ["--stop", ""], "--stop"),
    ],
)
def test_what_cannot_be_read_gets_one_sentence(turnstile, checkpoint, files, words, named):
    assert named in turnstile("inspect", checkpoint(files), *words).complaint


def test_a_model_that_is_not_there_gets_one_sentence(turnstile, original):
    assert "There is no folder" in turnstile("inspect", original / "missing").complaint
    assert "is a file" in turnstile("inspect", original / "config.json").complaint
    assert "nor a model" in turnstile("inspect", "not a name").complaint
