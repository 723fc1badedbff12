"""The middleware in front of every POST route, except those in `turnstile.api.exempt`.

It reads the body within the server's limits, and refuses new requests during a drain. If the route builds a
prompt, it takes Turnstile's fields out of the body, makes a `Turn`, and has vLLM serve the request while that
turn is open.
"""

from http import HTTPStatus
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from starlette._utils import get_route_path  # vLLM's check of API keys uses this path too.
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnstile.api.body import lingering, parse_json, read_body
from turnstile.api.connection import Connection
from turnstile.api.counts import check_fields, check_messages
from turnstile.api.errors import error_response
from turnstile.api.exempt import is_exempt
from turnstile.api.idempotency import IdempotentRequest, adds_items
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
"""The key of `(bytes, parsed body)` in a request's scope. With it, vLLM need not parse the body again."""

_LARGE = 2**16


class Intake:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # uvicorn can start a connection's next request in the previous one's context, where a turn is set.
        current_turn.set(None)
        if scope["type"] != "http" or scope["method"] != "POST" or is_exempt(get_route_path(scope)):
            return await self._app(scope, receive, send)
        return await _Post(self._app, scope, receive, send).answer()


class _Post:
    """One POST request, on its way to the app."""

    def __init__(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._app, self._scope, self._receive, self._send = app, scope, receive, send
        self._gateway: Gateway = scope["app"].state.turnstile
        self._path, self._headers = get_route_path(scope), Headers(scope=scope)

    async def answer(self) -> None:
        gateway, receive, send = self._gateway, self._receive, self._send
        raw = body = None
        try:
            raw = await read_body(self._headers, receive, gateway.settings)
            body = await _parsed(raw, self._headers, gateway.settings)
            if not self._path.endswith("/cancel"):  # A live turn can still be cancelled during a drain.
                self._refuse_if_draining()
            await self._serve(raw, body)
        except ClientDisconnect:
            pass
        except Refusal as refusal:
            if body and isinstance(transfer := body.get("kv_transfer_params"), dict):
                await gateway.engine.reject(transfer, self._headers)
            if raw is None and refusal.status is HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                send = lingering(send, receive, gateway.settings)
            close = raw is None or gateway.inflight.draining
            await error_response(refusal, self._path, close=close)(self._scope, receive, send)

    async def _serve(self, raw: bytes, body: dict[str, Any] | None) -> None:
        """Validate the request and make its turn. Then pass it on, unless it repeats an earlier request."""
        gateway, scope, path, headers = self._gateway, self._scope, self._path, self._headers
        guarded, trajectory = path.startswith("/v1/"), trajectory_of(scope)
        api = turn = idempotent = None
        if body is not None:
            check_fields(body)
            api = _api_of(path, body) if gateway.model.generates else None
            if api is None:
                check_messages(body, "items" if "/conversations" in path else "messages", gateway.settings)
        if headers.get(HEADER) and (api or adds_items(path)):
            idempotent = IdempotentRequest(headers, f"{trajectory or ''}{path}", body)
        if api and body is not None:
            _drop_nulls(body)
            options = take_options(body, api, gateway, guarded=guarded, trajectory=trajectory)
            raw = await _serialised(body, large=len(raw) > _LARGE)
            owner = owner_of(headers, gateway) if guarded else None
            turn = Turn(api, owner, options, headers.get("x-request-id"), scope.setdefault("state", {}))

        if not (idempotent and gateway.sessions and (turn is None or turn.options.storage.writes)):
            return await self._pass_on(turn, raw, body)
        owner, keep = owner_of(headers, gateway), bool(turn and turn.options.storage.keep)
        async with idempotent.claimed(gateway.sessions, owner, self._receive, keep=keep) as outcome:
            if isinstance(outcome, Response):
                return await outcome(scope, self._receive, self._send)
            self._refuse_if_draining()  # A drain may have begun while this request waited for its claim.
            scope.setdefault("state", {})[CLAIM] = outcome
            return await self._pass_on(turn, raw, body)

    async def _pass_on(self, turn: Turn | None, raw: bytes, body: dict[str, Any] | None) -> None:
        gateway, scope = self._gateway, self._scope
        if turn is None or body is None:
            return await self._app(scope, _replaying(raw, self._receive), self._send)
        connection = Connection(gateway, turn, scope, self._receive, self._send)
        async with gateway.serving(turn), connection.watched():
            # A turn holds on to a request's items. vLLM could change them, so it must parse its own copy.
            if not turn.api.row.takes_items:
                scope[PARSED_BODY] = raw, body
            elif await fill_in(body, turn, gateway):
                raw = await _serialised(body, large=len(raw) > _LARGE)
            MutableHeaders(scope=scope)["content-length"] = str(len(raw))
            return await self._app(scope, _replaying(raw, connection.receive), connection.send)

    def _refuse_if_draining(self) -> None:
        if self._gateway.inflight.draining:
            raise Unavailable("This server is shutting down.")


async def _parsed(raw: bytes, headers: Headers, limits: Settings) -> dict[str, Any] | None:
    """The parsed body, or None unless it is a JSON object. Any other body is left for vLLM to deal with."""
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
    """Many clients send null for a field that they do not set, but vLLM accepts null in only some fields."""
    for name in [name for name, value in body.items() if value is None]:
        if name != "max_tokens":  # vLLM accepts null here, and decides for itself what it means.
            del body[name]


async def _serialised(body: object, *, large: bool) -> bytes:
    """A `large` body is slow to parse and to serialise, so other requests get to run before and after."""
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
    """A `receive` that gives the body once, and then the client's messages, so vLLM sees a disconnect."""
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay
