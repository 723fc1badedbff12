"""The next turn, and a trainer, get the very ids that were sampled."""

from uuid import uuid4

import pytest

from tests.support.apis import ask, assistant, user
from tests.support.prompts import END, SAMPLED, next_turn, prompt_for
from tests.support.script import ids, say, spelled
from tests.support.shapes import SLOPE, logprobs, talking, text_of
from tests.support.trajectories import Trajectory, sampled_in

HELLO = spelled("Hello")
"""The tokenizer would give other ids for this text."""

ENDINGS = pytest.mark.parametrize(
    ("ending", "fields"), [(ids(END), {}), (ids(" one", " two"), {"stop": " one two"})], ids=["turn", "stop"]
)


@ENDINGS
@pytest.mark.parametrize("stored", [False, True], ids=["resent", "stored"])
def test_the_next_prompt_has_them(shape, stored, ending, fields):
    said, question = [*HELLO, *talking(shape.lead)], user(uuid4().hex[:8])
    script, how = say(*said, *ending, burst=5), {"history": SAMPLED}
    if stored:
        how["conversation"] = shape.server.openai().conversations.create().id
    answer = shape.ask("chat", script, messages=[question], stream=stored, **how, **fields)
    talk = [] if stored else [question, assistant(answer.text)]
    following = prompt_for(shape.server, [*talk, user("Again")], **how)
    assert following == shape.server.given(script)["prompt"] + said + next_turn("Again")


@pytest.mark.parametrize(("api", "stream"), [("chat", True), ("responses", False), ("messages", True)])
def test_a_trajectory_has_them_with_their_logprobs(shape, api, stream):
    trajectory, said = Trajectory(shape.server), [*HELLO, *talking(shape.lead)]
    first, second = say(*said, END, burst=5, slope=SLOPE), say(*HELLO, " one", " two", burst=5, slope=SLOPE)
    shape.ask(api, first, through=trajectory, stream=stream)
    talk = [user("Hello"), assistant(text_of(said)), user("Again")]
    ask(trajectory, api, second, messages=talk, stream=stream, stop=" one")
    (rollout,) = trajectory.rollouts()
    last = [*HELLO, *ids(" one")]
    assert rollout["token_ids"] == shape.server.given(first)["prompt"] + said + next_turn("Again") + last
    assert sampled_in(rollout) == said + ids(END) + last
    sampled = [value for value in rollout["logprobs"] if value is not None]
    assert sampled == logprobs(len(said) + 1) + logprobs(len(last))
