"""Random trees of turns, on the tests' own templates and on the real ones."""

import asyncio
import math
import random

import pytest

from tests.unit.history import models
from tests.unit.history.chats import TOOLS, assistant, calling, result, sampling, user
from tests.unit.sessions.trajectories.harness import Replica
from turnstile.sessions.stores import open_store

PIECES = ["hel", "lo", " ", "\n", " café", "好", "🙂", "."]
MOVES = ["go on"] * 5 + ["retry", "edit", "compact", "sub-agent"]
ENDINGS = ["marker"] * 3 + ["eos", "stop", "stop inside a token", "length", "call", "hang-up"]
TURNS = 14


async def grow(replicas, trajectory, chance):
    """Returns each choice by its id and index, with the earlier choices that it was sent unedited."""
    model = replicas[0].model
    takes_tools = "Rain" in (model.try_render([user("Q"), calling(), result("Rain")], tools=TOOLS) or "")
    how = {"tools": TOOLS if takes_tools and chance.random() < 0.5 else None, "keep": chance.random() < 0.3}
    log, asked, answered = {}, [], []

    async def hang_up(turn):
        turn.hang_up()

    for number in range(TURNS):
        move = chance.choice(MOVES) if answered else "sub-agent"
        if move == "retry":
            messages, before = chance.choice(asked)
        elif move == "sub-agent":
            messages, before = [user(f"Task {number}.")], []
        else:
            messages, before = chance.choice(answered[-3:])
            if move == "edit":
                messages, before = [*messages[:-1], assistant(f"Edited {number}")], before[:-1]
            elif move == "compact":
                messages, before = [user(f"In short, {number}."), assistant("So.")], []
            following = result if messages[-1].get("tool_calls") else user
            messages = [*messages, following(f"Next {number}.")]
        asked.append((messages, before))

        ending = chance.choice(ENDINGS)
        last = {
            "marker": [model.profile.end_of_turn[0].text],
            "stop": ["ST", "OP"],
            "length": [],
            "hang-up": [],
        }
        last = (last | {"stop inside a token": [" ST", "OP"]}).get(ending, [model.eos])
        calls = ending == "call" and how["tools"]
        outputs = [
            sampling(f"Reply {number}", f"/{index}", *chance.choices(PIECES, k=chance.randrange(4)), *last)
            for index in range(1 if calls else chance.choice([1, 1, 3]))
        ]
        parsed = calling(f"Oslo {number}") if calls else None
        meanwhile = hang_up if ending == "hang-up" else None
        replica = chance.choice(replicas)
        for said in await replica.turn(
            trajectory, messages, *outputs, parsed=parsed, meanwhile=meanwhile, **how
        ):
            log[said.id, said.index] = said, before
            if not meanwhile:
                answered.append(([*messages, said.message], [*before, (said.id, said.index)]))
    return log


def check(model, seed, folder):
    async def run():
        store = await open_store(f"sqlite:///{folder}/store.db")
        async with Replica(store, model) as one, Replica(store, model) as other:
            trajectory = await one.create()
            grown = (
                await grow([one, other], trajectory, random.Random(seed)),
                await other.rollouts(trajectory),
            )
        await store.close()
        return grown

    assert model.profile  # Derive it now, because that runs an event loop of its own.
    log, rollouts = asyncio.run(run())
    paths = [[(turn.id, turn.choice) for turn in rollout.turns] for rollout in rollouts]
    inner = {name for path in paths for name in path[:-1]}
    assert sorted(path[-1] for path in paths) == sorted(log.keys() - inner)

    for rollout, path in zip(rollouts, paths, strict=True):
        ids, expected = list(rollout.token_ids), [None] * len(rollout.token_ids)
        for depth, (turn, name) in enumerate(zip(rollout.turns, path, strict=True)):
            said, before = log[name]
            assert (ids[: turn.start], ids[turn.start : turn.end] + turn.dropped_token_ids) == (
                said.prompt,
                said.output,
            )
            expected[turn.start : turn.end] = said.logprobs[: turn.end - turn.start]
            # A turn follows the last reply that its client resent unedited, unless it says why it cannot.
            assert path[:depth][-1:] == before[-1:] or (turn.history_fallback, depth) == ("template", 0)
            if turn.dropped_token_ids:
                assert turn.finish_reason != "length"
                assert ids[turn.end :][: len(turn.dropped_token_ids)] != turn.dropped_token_ids
        assert (len(ids), rollout.turns[-1].dropped_token_ids) == (rollout.turns[-1].end, [])
        assert [None if math.isnan(value) else value for value in rollout.logprobs] == expected
        assert list(rollout.loss_mask) == [int(value is not None) for value in expected]
    return rollouts


@pytest.mark.parametrize(
    "name", ["CHATML", "BAICHUAN", "VICUNA", "ALPACA", "GLM", "TWO_CLOSERS", "OTHER_STOP"]
)
def test_every_turn_is_in_a_rollout_as_the_engine_saw_it(name, tmp_path):
    rollouts = check(getattr(models, name), name, tmp_path)
    assert max(len(rollout.turns) for rollout in rollouts) > 1


@models.each_shared_template
def test_every_turn_is_in_a_rollout_on_a_real_template(name, tmp_path):
    check(models.shared(name), name, tmp_path)
