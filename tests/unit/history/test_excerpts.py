"""A rendering made from an excerpt is the whole rendering, or there is none."""

import asyncio
import random
from functools import partial

import pytest

from tests.unit.history.chats import TOOLS, assistant, calling, result, system, user
from tests.unit.history.checkpoints import Checkpoint, real, real_names
from turnstile.history.excerpts import Shape, extended, is_exact
from turnstile.renderings import Renderings, keys_of


async def rendered(checkpoint, tools, messages):
    return checkpoint.render(messages, tools=tools)


def a_step(dice, number, odds):
    """A reply and what the client sends back. `odds` are the chances of a call, a thought and an oddity."""
    text = f"Text {dice.randrange(6)}"
    thought = dice.choice([{"reasoning": f"Hm {number}."}, {"content": f"<think>Hm {number}.</think>So."}])
    thought = thought if dice.random() < odds[1] else {}
    extra = dice.choice([user(text), assistant(text), system(text), user([{"type": "text", "text": text}])])
    extras = [extra] * (dice.random() < odds[2])
    if dice.random() > odds[0]:
        odd = dice.choice([f"<tool_response>{number}</tool_response>", "/no_think", "/think", "", "Begin."])
        return [assistant(text) | thought, user(odd if dice.random() < 2 * odds[2] else text), *extras]
    ids = [f"call{number:03}{at:02}" for at in range(dice.choice([1, 1, 2]))]
    calls = [call for id_ in ids for call in calling(text, id_)["tool_calls"]]
    calls[0]["function"]["name"] = dice.choice(["weather", "python"])
    return [{**calling(), "tool_calls": calls, **thought}, *(result(text, id_) for id_ in ids), *extras]


async def shortened_turns(render, dice, odds, verdicts):
    """`verdicts` caches the result of the self-check for each shape of chat."""
    messages, count = [*dice.choice([[], [system("Be brief.")]]), user("Begin.")], 0
    text = await render(messages)
    for number in range(14):
        known, step = len(messages), a_step(dice, number, odds)
        if whole := await render([*messages, *step]):
            messages += step
            got = text and await extended(text, messages, known, render)
            if got not in (None, whole):
                if (shape := Shape.of(messages)) not in verdicts:
                    verdicts[shape] = await is_exact(render, shape)
                assert not verdicts[shape], messages
            text, count = whole, count + (got == whole)
    return count


@pytest.mark.parametrize("name", real_names())
def test_on_a_real_template_a_chat_is_rendered_rightly_or_the_self_check_fails(name):
    render, verdicts = partial(rendered, real(name), TOOLS), {}
    for odds in ((0, 0.3, 0.2), (0.5, 0.5, 0.1), (0.9, 0.2, 0.1)):
        asyncio.run(shortened_turns(render, random.Random(f"{name}{odds}"), odds, verdicts))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3", "gemma3"])
def test_on_a_common_template_most_turns_are_shortened(name):
    render, calls = partial(rendered, real(f"trl/{name}"), TOOLS), "qwen" in name
    assert asyncio.run(is_exact(render, Shape(("system",), calls)))
    assert asyncio.run(shortened_turns(render, random.Random(0), (calls, calls, 0), {})) > 9


LATER_QUESTIONS = "messages[loop.index:] | selectattr('role', 'eq', 'user') | list | length"


@pytest.mark.parametrize(
    ("written", "exact"),
    [
        ("m.content", True),
        ("m.content if loop.revindex < 9", False),
        ("m.content ~ ('!' if loop.index > 9)", False),
        ("m.content ~ loop.index // 9", False),
        ("m.content ~ ('!' if m == messages[-1])", False),
        (f"'[cleared]' if m.role == 'tool' and {LATER_QUESTIONS} > 2 else m.content", False),
        ("m.content if messages[0].role == 'system' else raise_exception('No.')", True),
        ("m.content if messages[0].role != 'system' else raise_exception('No.')", False),
    ],
)
def test_a_template_that_looks_far_or_refuses_the_scenes_fails_the_self_check(written, exact):
    source = f"{{% for m in messages %}}<|im_start|>{{{{ {written} }}}}<|im_end|>{{% endfor %}}"
    assert (
        asyncio.run(is_exact(partial(rendered, Checkpoint(source), None), Shape(("system",), True))) is exact
    )


def test_a_rendering_is_found_only_by_its_own_chat_and_is_replaced_by_the_next():
    renderings, chat = Renderings(2**20), [user("a"), assistant("b"), user("c")]
    renderings.keep(keys_of(b"ann", chat), "abc")
    longer = [*chat, assistant("d"), user("e")]
    assert renderings.find(keys_of(b"ann", [dict(reversed(one.items())) for one in longer])) == (3, "abc")
    assert renderings.find(keys_of(b"bob", longer)) is None
    assert renderings.find(keys_of(b"ann", [user("edited"), *longer[1:]])) is None
    renderings.keep(keys_of(b"ann", longer), "abcde")
    assert (renderings.find(keys_of(b"ann", chat)), renderings.find(keys_of(b"ann", longer))) == (
        None,
        (5, "abcde"),
    )
