"""Clear errors for the parts of OpenAI's API that agents try to use and that this server does not offer."""

from http import HTTPStatus

from fastapi import APIRouter, WebSocket

from turnstile.api.errors import error_response
from turnstile.errors import Refusal

router = APIRouter(prefix="/v1/responses", include_in_schema=False)


@router.post("/compact")
async def _compact() -> None:
    message = 'This server does not compact. Send `truncation: "auto"` to drop the oldest turns and steps.'
    raise Refusal(message, status=HTTPStatus.METHOD_NOT_ALLOWED)


@router.websocket("")
async def _websocket_mode(websocket: WebSocket) -> None:
    """Answers 426, because Codex falls back to HTTP at once on that status."""
    refusal = Refusal("This server has no WebSocket mode; use HTTP.", status=HTTPStatus.UPGRADE_REQUIRED)
    await websocket.send_denial_response(error_response(refusal, websocket.url.path))
