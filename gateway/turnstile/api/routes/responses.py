"""Stored responses. These routes replace vLLM's own, whose store does not keep owners apart.

A response may have been stored by an earlier release, or be running on one. So every response passes through
`conforming_response` before it is returned.
"""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query
from starlette.responses import StreamingResponse

from turnstile.api.open_responses import conforming_response
from turnstile.api.resume import resumed
from turnstile.api.routes.dependencies import Owner, TheGateway, TheSessions
from turnstile.api.routes.pages import Page
from turnstile.errors import NotFound, Refusal
from turnstile.sessions.responses import RUNNING

router = APIRouter(prefix="/v1/responses/{response_id}", tags=["responses"])

_CANCEL_TRIES = 6
"""A response stored as running is on some process, which may be too busy to answer in one try's 0.5 s."""


@router.get("")
async def retrieve_response(
    response_id: str,
    sessions: TheSessions,
    owner: Owner,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=-1, lt=2**53)] = None,
) -> Any:
    """Get a stored response.

    With `stream`, get a background response's events instead: all of them, or those whose sequence number is
    above `starting_after`.
    """
    if not stream:
        return conforming_response(await sessions.responses.poll(owner, response_id))
    if not (await sessions.responses.get(owner, response_id)).get("background"):
        raise Refusal("Only a response that was created with `background` can be streamed again.", "stream")
    events = resumed(sessions, owner, response_id, after=-1 if starting_after is None else starting_after)
    return StreamingResponse(events, headers={"X-Accel-Buffering": "no"}, media_type="text/event-stream")


@router.delete("")
async def delete_response(response_id: str, gateway: TheGateway, sessions: TheSessions, owner: Owner) -> Any:
    if (await sessions.responses.get(owner, response_id))["status"] in RUNNING:
        await cancel_response(response_id, gateway, owner)
    await sessions.responses.delete(owner, response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


@router.get("/input_items")
async def list_input_items(response_id: str, page: Page, sessions: TheSessions, owner: Owner) -> Any:
    return page.of(await sessions.responses.inputs(owner, response_id))


@router.post("/cancel")
async def cancel_response(response_id: str, gateway: TheGateway, owner: Owner) -> Any:
    """Cancel a response, even one that is not in the background. One that has ended is returned as it is."""
    for _ in range(_CANCEL_TRIES):
        with suppress(NotFound):
            if live := await gateway.cancels.cancel(owner, response_id):
                return conforming_response(
                    {**live, "status": "cancelled"} if live["status"] in RUNNING else live
                )
        if gateway.sessions is None:
            raise NotFound("response")
        stored = await gateway.sessions.responses.poll(owner, response_id)
        if stored["status"] not in RUNNING:
            break
    return conforming_response(stored)
