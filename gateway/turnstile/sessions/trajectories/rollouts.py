"""Reading sequences to train on off a tree: one for each leaf."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from turnstile.sessions.trajectories.tree import Tree


@dataclass(frozen=True, slots=True)
class TurnInRollout:
    id: str | None
    choice: int
    start: int
    end: int
    finish_reason: str
    stop_reason: str | int | None
    history_fallback: str | None
    dropped_token_ids: list[int]
    """The ids that were sampled after `end` but are not in the next turn's prompt, such as a hidden stop."""


@dataclass(frozen=True, slots=True)
class Rollout:
    token_ids: Sequence[int]
    loss_mask: Sequence[int]
    logprobs: Sequence[float]
    """NaN wherever the mask is 0."""
    turns: Sequence[TurnInRollout]


def rollouts_of(tree: Tree) -> Iterator[Rollout]:
    parents = {node.parent.number for node in tree.nodes if node.parent}
    return (_rollout(tree, number) for number in range(len(tree.nodes)) if number not in parents)


def _rollout(tree: Tree, leaf: int) -> Rollout:
    ids = tree.ids(leaf)
    mask, logprobs, turns = bytearray(len(ids)), array("f", [math.nan]) * len(ids), []
    node, end = tree.nodes[leaf], len(ids)
    while True:
        outcome, start, stayed = node.outcome, node.start, end - node.start
        mask[start:end] = node.output.mask[:stayed]
        logprobs[start:end] = node.output.logprobs[:stayed]
        reasons = outcome.finish_reason, outcome.stop_reason, outcome.history_fallback
        turns.append(
            TurnInRollout(outcome.id, outcome.choice, start, end, *reasons, node.output.ids[stayed:].tolist())
        )
        if (parent := node.parent) is None:
            return Rollout(ids, mask, logprobs, turns[::-1])
        node, end = tree.nodes[parent.number], parent.stayed
