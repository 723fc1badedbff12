"""A refusal, in the error shape of the API that was called."""

import json
from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from turnstile.apis import error_shape
from turnstile.errors import OutcomeUnknown, Refusal

_ANTHROPIC_TYPES = {
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


def openai_error(refusal: Refusal) -> dict[str, object]:
    kind = f"{refusal.status.phrase.replace(' ', '').removesuffix('Error')}Error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": refusal.code}}


def error_event(refusal: Refusal) -> dict[str, Any]:
    """The error as a Responses API event. OpenAI's SDKs raise only for an event with the key `error`."""
    code = "invalid_request_error" if refusal.status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    error = {"code": code, "message": str(refusal), "param": refusal.field}
    return {"type": "error", **error, "error": {"type": code, **error}}


def error_response(refusal: Refusal, path: str, *, close: bool = False) -> Response:
    """With `close`, the connection is closed after this answer."""
    body = openai_error(refusal)
    if error_shape(path) == "anthropic":
        kind = _ANTHROPIC_TYPES.get(refusal.status, "invalid_request_error")
        body = {"type": "error", "error": {"type": kind, "message": str(refusal)}}
    headers = {"Connection": "close"} if close else {}
    if isinstance(refusal, OutcomeUnknown):
        headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's SDKs obey this.
    elif refusal.status is HTTPStatus.SERVICE_UNAVAILABLE:
        headers["Retry-After"] = "1"
    return Response(json.dumps(body), refusal.status, headers, "application/json")
