"""The conversations that are measured. Each has a `history`, and gives any number of further steps."""

import json
import random
from functools import cache

from tests.support.apis import assistant, user
from tests.support.checkpoint import tokenizer
from tests.support.script import say

WORD = " owl"
"""Every reply begins with this word, by which a client sees the first token."""


@cache
def _words():
    decoded = (tokenizer().decode([token]) for token in range(1000, 20000))
    return [word for word in decoded if word[0] == " " and word[1:].isalpha() and WORD not in word]


class Workload:
    def __init__(self):
        self.dice = random.Random(0)
        self.fields = {}

    def prose(self, tokens):
        return "".join(self.dice.choices(_words(), k=tokens))


class Chat(Workload):
    """A chat of about `tokens` tokens, in messages of 250."""

    def __init__(self, tokens):
        super().__init__()
        self.history = [(user, assistant)[index % 2](self.prose(245)) for index in range(tokens // 250)]

    def step(self):
        """The new messages, the script of their reply, and that reply as a client would resend it."""
        return [user(f"And{self.prose(2)}?")], say(WORD, "<|endoftext|>"), assistant(WORD)


class Agent(Workload):
    """One task, 30 tools, and steps of about 720 tokens: a thought, a call, and code as its result."""

    def __init__(self, steps):
        super().__init__()
        self.fields = {"tools": [self._tool(number) for number in range(30)]}
        self.history = [{"role": "system", "content": self.prose(500)}]
        self._next = user(self.prose(100))
        for _ in range(steps):
            new, _, reply = self.step()
            self.history += [*new, reply]

    def step(self):
        thought, call_id = WORD + self.prose(80), f"call_{self.dice.getrandbits(64):x}"
        name, arguments = f"tool_{self.dice.randrange(30)}", {"field_0": self._code(3), "field_1": "a.py"}
        written = json.dumps({"name": name, "arguments": arguments})
        script = say("<think>", thought, "</think>\n\n<tool_call>\n", written, "\n</tool_call><|im_end|>")
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        new, self._next = [self._next], {"role": "tool", "tool_call_id": call_id, "content": self._code(32)}
        return new, script, {**assistant(None), "reasoning": thought, "tool_calls": [call]}

    def _tool(self, number):
        fields = {f"field_{at}": {"type": "string", "description": self.prose(12)} for at in range(4)}
        parameters = {"type": "object", "properties": fields, "required": ["field_0"]}
        function = {"name": f"tool_{number}", "description": self.prose(40), "parameters": parameters}
        return {"type": "function", "function": function}

    def _code(self, lines):
        line = '    if{} <{}:\n        print("{}")\n'
        return "".join(line.format(self.prose(1), self.prose(1), self.prose(6)) for _ in range(lines))
