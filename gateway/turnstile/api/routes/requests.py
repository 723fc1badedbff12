"""A caller's live requests."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from turnstile.api.routes.dependencies import Owner, TheGateway, TheSessions
from turnstile.apis import Api

router = APIRouter(prefix="/v1", tags=["turnstile"])


class LiveRequest(BaseModel):
    object: Literal["request"] = "request"
    id: str | None
    request_id: str | None
    api: Api
    created_at: int
    prompt_tokens: int
    generated_tokens: int


class LiveRequests(BaseModel):
    object: Literal["list"] = "list"
    data: list[LiveRequest]


class Cancelled(BaseModel):
    object: Literal["request"] = "request"
    id: str
    cancelled: Literal[True] = True


class CancelledTurn(BaseModel):
    object: Literal["request"] = "request"
    id: str | None
    conversation: str
    cancelled: Literal[True] = True


@router.get("/requests")
async def list_requests(gateway: TheGateway, owner: Owner) -> LiveRequests:
    """List the caller's live requests in this API process. `id` is null until the prompt has been built."""
    return LiveRequests(
        data=[
            LiveRequest(
                id=turn.id,
                request_id=turn.request_id,
                api=turn.api,
                created_at=int(turn.created_at),
                prompt_tokens=sum(len(choice.prompt) for choice in turn.choices if choice.index == 0),
                generated_tokens=sum(len(choice.reply.tokens) for choice in turn.choices),
            )
            for turn in gateway.inflight
            if turn.owner == owner and turn.cancellable
        ]
    )


@router.post(
    "/requests/{request_id:path}/cancel",
    responses={404: {"description": "The caller has no such live request."}},
)
async def cancel_request(request_id: str, gateway: TheGateway, owner: Owner) -> Cancelled:
    """Cancel a live request, given its reply's id or the `X-Request-Id` that it was sent with."""
    await gateway.cancels.cancel(owner, request_id)
    return Cancelled(id=request_id)


@router.post(
    "/conversations/{conversation_id}/cancel",
    responses={404: {"description": "The caller has no such conversation, or no turn is running on it."}},
)
async def cancel_turn(
    conversation_id: str, gateway: TheGateway, sessions: TheSessions, owner: Owner
) -> CancelledTurn:
    """Cancel the turn that is running on a conversation. `id` in the answer is the id of its reply."""
    reply_id = await gateway.cancels.cancel_conversation(sessions, owner, conversation_id)
    return CancelledTurn(id=reply_id, conversation=conversation_id)
