"""The shared servers schedule as vLLM does on a GPU."""

import pytest

from tests.support.apis import ask
from tests.support.prompts import END
from tests.support.script import ids, say


@pytest.fixture(params=["server", "tuned"])
def shared(request):
    return request.getfixturevalue(request.param)


def test_a_step_is_scheduled_before_the_one_ahead_of_it_has_ended(shared):
    """A synchronous engine sees the marker first, and so never makes the token after it."""
    script = say("A", END, "B", "C")
    assert ask(shared, "chat", script).tokens == 2
    assert shared.made(script) == ids("A", END, "B")


def test_a_burst_is_several_tokens_a_step(shared):
    script = say(burst=4)
    assert ask(shared, "chat", script, max_tokens=13).tokens == 13
    shared.emitted(script)
    assert shared.events(script, "end")[0]["step_ends"][:4] == [1, 5, 9, 13]
