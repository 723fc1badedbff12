"""Creating, reading and deleting trajectories. `turnstile.api.recorded` serves their base URLs."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from starlette.responses import StreamingResponse

from turnstile.api.addresses import public_url
from turnstile.api.routes.dependencies import Owner, TheSessions
from turnstile.pacing import let_others_run
from turnstile.sessions.trajectories.rollouts import Rollout, TurnInRollout, rollouts_of
from turnstile.sessions.trajectories.stored import Snapshot

router = APIRouter(prefix="/v1/trajectories", tags=["trajectories"])

_SLICE = 8192
"""How many numbers are serialised between two pauses. That takes well under a millisecond."""
_TURNS_IN_A_SLICE = 128


class NewTrajectory(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TrajectoryHead(BaseModel):
    id: str
    object: Literal["trajectory"] = "trajectory"
    created_at: int
    base_url: str = Field(description="Use this in place of the server's /v1 to have requests recorded.")
    running_turns: int = Field(description="How many requests have begun but are not yet in `rollouts`.")
    lost_turns: int = Field(description="How many requests began but could not be recorded.")


class RolloutBody(BaseModel):
    token_ids: list[int]
    loss_mask: list[Literal[0, 1]]
    logprobs: list[float | None]
    turns: list[TurnInRollout]


class TrajectoryBody(TrajectoryHead):
    rollouts: list[RolloutBody]


@router.post("")
async def create_trajectory(
    request: Request, sessions: TheSessions, owner: Owner, body: NewTrajectory | None = None
) -> TrajectoryBody:
    head = _head(await sessions.trajectories.create(owner), request)
    return TrajectoryBody(**head.model_dump(), rollouts=[])


@router.get("/{trajectory_id}", response_model=TrajectoryBody)
async def retrieve_trajectory(
    trajectory_id: str, request: Request, sessions: TheSessions, owner: Owner
) -> Any:
    """Get a trajectory with its rollouts, in the order in which they were recorded.

    The turns form a tree, in which a turn's parent is the turn that it continues. Each leaf gives a rollout.
    """
    snapshot = await sessions.trajectories.read(owner, trajectory_id)
    return StreamingResponse(_written(snapshot, _head(snapshot, request)), media_type="application/json")


@router.delete("/{trajectory_id}")
async def delete_trajectory(trajectory_id: str, sessions: TheSessions, owner: Owner) -> Any:
    await sessions.trajectories.delete(owner, trajectory_id)
    return {"id": trajectory_id, "object": "trajectory.deleted", "deleted": True}


def _head(snapshot: Snapshot, request: Request) -> TrajectoryHead:
    return TrajectoryHead(
        id=snapshot.head.id,
        created_at=snapshot.head.created_at,
        base_url=f"{public_url(request)}{router.prefix}/{snapshot.head.id}/v1",
        running_turns=snapshot.running,
        lost_turns=snapshot.lost,
    )


async def _written(snapshot: Snapshot, head: TrajectoryHead) -> AsyncIterator[bytes]:
    """Serialise a `TrajectoryBody` a slice at a time.

    Each rollout repeats the turns that it shares with others, so the JSON can be far larger than the tree.
    """
    yield to_json(head).removesuffix(b"}") + b',"rollouts":['
    for number, rollout in enumerate(rollouts_of(snapshot.tree)):
        yield b"," * bool(number)
        async for piece in _rollout(rollout):
            yield piece
    yield b"]}"


async def _rollout(rollout: Rollout) -> AsyncIterator[bytes]:
    columns: list[tuple[bytes, Sequence[object], int]] = [
        (b'{"token_ids":[', rollout.token_ids, _SLICE),
        (b'],"loss_mask":[', rollout.loss_mask, _SLICE),
        (b'],"logprobs":[', rollout.logprobs, _SLICE),
        (b'],"turns":[', rollout.turns, _TURNS_IN_A_SLICE),
    ]
    await let_others_run()
    for opening, values, size in columns:
        for start in range(0, len(values) or 1, size):
            if start:
                await let_others_run()
            written = to_json(list(values[start : start + size]), inf_nan_mode="null")
            yield (b"," if start else opening) + written[1:-1]
    yield b"]}"
