"""The middleware through which every request with a body passes."""

from http import HTTPStatus
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from starlette._utils import get_route_path  # What vLLM's own check of API keys goes by.
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnstile.api.body import lingering, parse_json, read_body
from turnstile.api.connection import Connection
from turnstile.api.counts import check_fields, check_messages
from turnstile.api.errors import error_response
from turnstile.api.exempt import is_exempt
from turnstile.api.idempotency import Keyed, adds_items
from turnstile.api.inputs import fill_in
from turnstile.api.options import take_options
from turnstile.api.owners import owner_of
from turnstile.api.recorded import trajectory_of
from turnstile.apis import APIS, Api
from turnstile.errors import Refusal, Unavailable
from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn, current_turn
from turnstile.pacing import let_others_run
from turnstile.sessions.repeats import CLAIM, HEADER
from turnstile.settings import Settings

PARSED_BODY = "turnstile.body"
"""The key in a request's scope under which its body stands, as the bytes that are passed on and as parsed."""

_LARGE = 2**16


class Intake:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # uvicorn can start a connection's next request in the context of the one before.
        current_turn.set(None)
        if scope["type"] != "http" or scope["method"] != "POST" or is_exempt(get_route_path(scope)):
            return await self._app(scope, receive, send)
        gateway: Gateway = scope["app"].state.turnstile
        path, headers = get_route_path(scope), Headers(scope=scope)
        raw = body = None
        try:
            raw = await read_body(headers, receive, gateway.settings)
            body = await _parsed(raw, headers, gateway.settings)
            # While draining, what is live can still be cancelled.
            if gateway.inflight.draining and not path.endswith("/cancel"):
                raise Unavailable("This server is shutting down.")
            await self._serve(gateway, path, raw, body, scope, receive, send)
        except ClientDisconnect:
            pass
        except Refusal as refusal:
            if body and isinstance(transfer := body.get("kv_transfer_params"), dict):
                await gateway.engine.reject(transfer, headers)
            if raw is None and refusal.status is HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                send = lingering(send, receive, gateway.settings)
            close = raw is None or gateway.inflight.draining
            await error_response(refusal, path, close=close)(scope, receive, send)
        return None

    async def _serve(
        self,
        gateway: Gateway,
        path: str,
        raw: bytes,
        body: dict[str, Any] | None,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        headers, guarded = Headers(scope=scope), path.startswith("/v1/")
        trajectory = trajectory_of(scope)
        api = turn = keyed = None
        if body is not None:
            check_fields(body)
            api = _api_of(path, body) if gateway.model.generates else None
            if api is None:
                check_messages(body, "items" if "/conversations" in path else "messages", gateway.settings)
        if headers.get(HEADER) and (api or adds_items(path)):
            keyed = Keyed(headers, f"{trajectory or ''}{path}", body)
        if api and body is not None:
            _drop_nulls(body)
            options = take_options(body, api, gateway, guarded=guarded, trajectory=trajectory)
            raw = await _serialised(body, large=len(raw) > _LARGE)
            owner = owner_of(headers, gateway) if guarded else None
            turn = Turn(api, owner, options, headers.get("x-request-id"), scope.setdefault("state", {}))

        if not (keyed and gateway.sessions and (turn is None or turn.options.storage.writes)):
            return await self._pass_on(gateway, turn, raw, body, scope, receive, send)
        keep = bool(turn and turn.options.storage.keep)
        async with keyed.claimed(gateway.sessions, owner_of(headers, gateway), receive, keep=keep) as outcome:
            if isinstance(outcome, Response):
                return await outcome(scope, receive, send)
            if gateway.inflight.draining:  # It has begun while this waited.
                raise Unavailable("This server is shutting down.")
            scope.setdefault("state", {})[CLAIM] = outcome
            return await self._pass_on(gateway, turn, raw, body, scope, receive, send)

    async def _pass_on(
        self,
        gateway: Gateway,
        turn: Turn | None,
        raw: bytes,
        body: dict[str, Any] | None,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        if turn is None or body is None:
            return await self._app(scope, _replaying(raw, receive), send)
        connection = Connection(gateway, turn, scope, receive, send)
        async with gateway.serving(turn), connection.watched():
            if not turn.api.row.takes_items:  # A turn keeps its items, which nobody else may change.
                scope[PARSED_BODY] = raw, body
            elif await fill_in(body, turn, gateway):
                raw = await _serialised(body, large=len(raw) > _LARGE)
            MutableHeaders(scope=scope)["content-length"] = str(len(raw))
            return await self._app(scope, _replaying(raw, connection.receive), connection.send)


async def _parsed(raw: bytes, headers: Headers, limits: Settings) -> dict[str, Any] | None:
    """None unless the body is a JSON object. vLLM deals with any other."""
    kind, _, parameters = headers.get("content-type", "").lower().partition(";")
    if not raw or (kind and not kind.strip().endswith("json")):
        return None
    body = await parse_json(raw, parameters.partition("charset=")[2].strip('" '), limits)
    return body if isinstance(body, dict) else None


def _api_of(path: str, body: dict[str, Any]) -> Api | None:
    if path == "/invocations":
        return Api.CHAT if "messages" in body else Api.COMPLETIONS if "prompt" in body else None
    return APIS.get(path)


def _drop_nulls(body: dict[str, Any]) -> None:
    """Many clients write null for a field that they leave out, and vLLM takes that for only some."""
    for name in [name for name, value in body.items() if value is None]:
        if name != "max_tokens":  # On completions, null is how to ask for no limit.
            del body[name]


async def _serialised(body: object, *, large: bool) -> bytes:
    """Our parsing, this writing and vLLM's parsing each take a while on a large body."""
    if large:
        await let_others_run()
    try:
        raw = to_json(body)  # Several times as fast as `json`.
    except PydanticSerializationError:
        raise Refusal("The request body holds half of a surrogate pair, which is no character.") from None
    if large:
        await let_others_run()
    return raw


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Gives the body once, and then listens to the client again, or vLLM would miss a disconnect."""
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay
