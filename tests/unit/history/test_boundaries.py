import pytest

from tests.unit.history.checkpoints import OTHER_EOS
from tests.unit.history.forms import CHANNELS, NESTED, ONE_TURN, OPENERS, SEPARATED, THINKER, form

MENTIONS = form(
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>",
    "<|im_start|>assistant\n",
    start="<|im_start|>system\nPut calls in <tool_call></tool_call>.<|im_end|>",
)
BRACKETS = form(
    "{{ {'system': '[RULE]%s[/RULE]', 'developer': '[HINT]%s[/HINT]', 'user': '[INST]%s[/INST]',"
    " 'tool': '[RESULT]%s[/RESULT]', 'assistant': '%s'}[m.role] % m.content }}"
    "{% for call in calls %}[CALL]{{ call }}{% endfor %}{{ eos_token if m.role == 'assistant' }}",
    "",
)


@pytest.mark.parametrize(
    ("checkpoint", "boundaries"),
    [
        (THINKER, "<s> <|im_start|> <|im_end|>"),
        (MENTIONS, "<|im_start|> <|im_end|>"),
        (OPENERS, "<sop> <|system|> <|user|> <|assistant|> <|observation|>"),
        (
            OPENERS.naming("<|user|>", "<|observation|>"),
            "<sop> <|system|> <|user|> <|assistant|> <|observation|>",
        ),
        (BRACKETS, "[RULE] [/RULE] [HINT] [/HINT] [INST] [/INST] [RESULT] [/RESULT] </s>"),
        (SEPARATED, "<|role|>\n <|sep|>\n"),
        (CHANNELS, "<|start|> <|message|> <|end|>"),
        (NESTED, "<|open|> <|sep|> <|close|> <|over|>"),
        (ONE_TURN, "<|turn> <turn|> <|result> <result|>"),
    ],
)
def test_the_boundaries_frame_every_role_and_hold_nothing_that_only_a_reply_has(checkpoint, boundaries):
    assert set(checkpoint.profile.boundaries) - {OTHER_EOS} == set(boundaries.split(" "))


def test_every_eos_is_a_boundary_though_the_template_never_writes_it():
    assert OTHER_EOS in THINKER.profile.boundaries
