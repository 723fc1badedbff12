"""Seeing what prompt a request gives the engine."""

from tests.support.apis import ask
from tests.support.script import ids, say

END, EOS = "<|im_end|>", "<|endoftext|>"
KEEP, DROP, SAMPLED = {"stop_words": "keep"}, {"stop_words": "drop"}, {"tokens": "sampled"}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]

GLM = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def prompt_for(server, messages, api="chat", *pieces, **fields):
    """The ids that the engine gets for `messages`, to which it replies with `pieces`."""
    script = say(*pieces or (EOS,))
    ask(server, api, script, messages=messages, **fields)
    return server.given(script)["prompt"]


def next_turn(text):
    """What ChatML writes from the end of one reply to the start of the next."""
    return ids(f"{END}\n<|im_start|>user\n{text}{END}\n<|im_start|>assistant\n")
