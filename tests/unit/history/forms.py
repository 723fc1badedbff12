"""Small templates of our own, one for each form that real ones take."""

from tests.unit.history.checkpoints import Checkpoint

_CALLS = "m.tool_calls | default([]) | map(attribute='function.arguments') | map('tojson') | list"


def form(message, prompt, *, start="", **fields):
    """A template that writes `start`, then `message` for each `m`, and then the generation `prompt`."""
    return Checkpoint(
        f"{start}{{% for m in messages %}}{{% set calls = {_CALLS} %}}{message}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}",
        **fields,
    )


def printing(text):
    """Jinja would strip a line break that follows a block."""
    return f"{{{{ {text!r} }}}}"


THINKER = form(
    "<|im_start|>{{ m.role | replace('tool', 'user') }}\n"
    "{% if m.reasoning and loop.last %}<think>{{ m.reasoning }}</think>{% endif %}"
    "{{ '<tool_response>' ~ m.content ~ '</tool_response>' if m.role == 'tool' else m.content }}"
    "{% for call in calls %}<tool_call>{{ call }}</tool_call>{% endfor %}<|im_end|>\n",
    "<|im_start|>assistant\n<think>",
    start="{{ bos_token }}",
)
"""ChatML, with reasoning in the last reply only."""

OPENERS = form(
    "{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|><think></think>',"
    " 'tool': '<|observation|>'}[m.role] ~ m.content }}"
    "{% for call in calls %}<tool_call>{{ call }}</tool_call>{% endfor %}",
    "<|assistant|><think></think>",
    start="<sop>",
)
"""Nothing closes a turn, as in GLM."""

SEPARATED = form(
    "{{ m.role }}<|role|>\n{{ m.content }}<|sep|>\n{% for call in calls %}call<|role|>\n{{ call }}<|sep|>\n"
    "{% endfor %}",
    "assistant<|role|>\n",
    special=("<|role|>\n", "<|sep|>\n"),
)
"""A call is a message of its own, after the reply's text, as in GigaChat."""

CHANNELS = form(
    "{% if m.reasoning %}<|start|>assistant<|thought|><|message|>{{ m.reasoning }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
    "<|start|>assistant",
)
"""Reasoning is a message of its own, and is closed as an answer is."""

NESTED = form(
    "<|open|>{{ m.role }}<|sep|>{{ m.content }}{{ calls | join }}<|close|>message<|sep|><|over|>",
    "<|open|>assistant<|sep|>",
)
"""The closer has several markers, and the opener holds one of them too, as in Kimi K3."""

ONE_TURN = form(
    "{% if m.role == 'tool' %}{{ m.content }}<result|>{{ '' if loop.last or loop.nextitem.role != 'tool'"
    " else '<|result>' }}{% else %}"
    "{{ '' if not loop.first and loop.previtem.role == 'tool' and m.role == 'assistant'"
    " else '<|turn>' ~ m.role }}"
    "{% for part in m.content %}:{{ part.text }}{% endfor %}"
    "{% for call in calls %}<|call>{{ call }}<call|>{% endfor %}"
    "{{ '<|result>' if calls and not m.content else '<turn|>' }}{% endif %}",
    "{{ '' if messages[-1].role == 'tool' else '<|turn>assistant:' }}",
)
"""Calls, results and the answer share a turn, unless the calls come with content, as in Gemma 4."""
