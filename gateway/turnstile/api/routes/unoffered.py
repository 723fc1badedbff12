"""Parts of OpenAI's API that agents try, and that would otherwise fail without saying why."""

from http import HTTPStatus

from fastapi import APIRouter, WebSocket

from turnstile.api.errors import error_response
from turnstile.errors import Refusal

router = APIRouter(prefix="/v1/responses", include_in_schema=False)


@router.post("/compact")
async def compact() -> None:
    message = 'This server does not compact. With `truncation: "auto"` it drops the oldest turns and steps.'
    raise Refusal(message, status=HTTPStatus.METHOD_NOT_ALLOWED)


@router.websocket("")
async def websocket_mode(websocket: WebSocket) -> None:
    """On this status, Codex goes over to HTTP at once."""
    refusal = Refusal("This server has no WebSocket mode; use HTTP.", status=HTTPStatus.UPGRADE_REQUIRED)
    await websocket.send_denial_response(error_response(refusal, websocket.url.path))
