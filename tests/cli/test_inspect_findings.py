"""Which of `turnstile inspect`'s findings are faults, and the report that the manual shows."""

import json

import pytest

from tests.support.checkpoint import MODEL, write_checkpoint
from tests.support.manual import blocks
from tests.support.server import ROOT

MOVES_THE_SYSTEM_MESSAGE = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
    "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path)


def test_a_policy_that_will_fall_back_is_only_a_warning(turnstile, checkpoint):
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": 2}')
    ran = turnstile("inspect", checkpoint, "--chat-template", MOVES_THE_SYSTEM_MESSAGE, "--strict", "--json")
    assert ran.status == 0, ran.out
    assert any("`sampled` falls back" in warning for warning in json.loads(ran.out)["warnings"])


def test_a_checkpoint_with_no_eos_at_all_has_a_fault(turnstile, checkpoint):
    for name, key in (("config.json", "eos_token_id"), ("tokenizer_config.json", "eos_token")):
        (checkpoint / name).write_text(json.dumps(json.loads((checkpoint / name).read_text()) | {key: None}))
    ran = turnstile("inspect", checkpoint, "--strict", "--json")
    assert ran.status == 1
    assert any("No file names an EOS" in fault for fault in json.loads(ran.out)["faults"])


def test_an_empty_end_of_turn_leaves_only_the_eos_at_which_stock_vllm_stops(
    turnstile, checkpoint, monkeypatch
):
    def ends():
        return {
            end["text"] for end in json.loads(turnstile("inspect", checkpoint, "--json").out)["end_of_turn"]
        }

    assert {"<|im_end|>", "<|endoftext|>"} <= ends()
    monkeypatch.setenv("TURNSTILE_PROFILE__END_OF_TURN", "[]")
    assert ends() == {"<|endoftext|>"}


def test_the_manual_shows_the_report_as_it_is_printed(turnstile):
    command = f"$ turnstile inspect {MODEL}\n"
    (shown,) = (block.text for block in blocks(ROOT / "docs/commands.md") if block.text.startswith(command))
    assert turnstile("inspect", MODEL).out.split() == shown.removeprefix(command).split()
