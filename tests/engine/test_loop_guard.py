"""What the loop guard spares and what it cuts, in the text that vLLM decodes."""

import json
import random

import pytest

from tests.support.apis import ask, ended
from tests.support.live import ENDLESS
from tests.support.prompts import END, TOOLS
from tests.support.script import ids, say

SENTENCES = ["让我再检查一遍。", "所以答案应该是这样。", "但是题目问的是别的。", "也许我读错了题。"]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([[0] * 20] * 20),
        json.dumps([{"label": "neutral", "confidence": 0.9}] * 100),
        "uint8_t table[256] = {" + "0x00, " * 256 + "};",
    ],
    ids=["zeros", "labels", "C"],
)
def test_repetitive_data_arrives_whole(server, text):
    answer = ask(server, "chat", say(text, END, burst=64), max_tokens=ENDLESS)
    assert (answer.text, answer.finish, answer.tokens > 1024) == (text, "stop", True)


def test_a_tile_map_in_a_tool_call_arrives_whole(tuned):
    arguments = {"map": [[0] * 40] * 20}
    call = f"<tool_call>{json.dumps({'name': 'look', 'arguments': arguments})}</tool_call>"
    script = say("</think>", call, END, burst=64)
    answer = ask(tuned, "chat", script, max_tokens=ENDLESS, tools=TOOLS, loop_guard=True)
    (made,) = answer.events[0]["choices"][0]["message"]["tool_calls"]
    assert (answer.finish, json.loads(made["function"]["arguments"])) == ("tool_calls", arguments)


@pytest.mark.parametrize(
    "text",
    [
        "0, " * 3000,
        "".join(f"{number}. Be kind to others.\n" for number in range(1, 1000)),
        "".join(random.Random(0).choices(SENTENCES, k=1000)),
    ],
    ids=["zeros", "numbered", "shuffled"],
)
def test_a_runaway_that_is_no_cycle_of_prose_is_cut_late(server, text, stream):
    script = say(*ids(text)[:ENDLESS], burst=64, step_ms=1)
    answer = ask(server, "chat", script, stream=stream, max_tokens=ENDLESS)
    assert (answer.finish, answer.stop) == ended("chat", "repetition_detected")
    assert 4000 < answer.tokens < ENDLESS
