"""Serving the API at each trajectory's base URL, `/v1/trajectories/ID/v1`.

A request that is sent there is served by the usual route, and its turn is recorded in the trajectory.
"""

import re
from dataclasses import replace

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from turnstile.api.errors import error_response
from turnstile.api.fields import History
from turnstile.api.owners import owner_of
from turnstile.apis import APIS
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.history.policy import Policy, StopWords, Tokens

_TRAJECTORY = "turnstile.trajectory"

# The base URL ends in `/v1`, as OpenAI's SDK expects. Anthropic's SDK adds a second `/v1`, so allow that too.
_BELOW = re.compile("/v1/trajectories/(?P<id>[^/]+)(?:/v1)?(?P<route>/v1/.*)", re.DOTALL)

_SERVED = re.compile(
    "/v1/(chat/completions(/render)?|(responses|messages|models|conversations|requests)(/.*)?)"
)
"""The recorded APIs, and other routes that their clients need. Any other API could generate unrecorded."""


def trajectory_of(scope: Scope) -> str | None:
    """The id of the trajectory whose base URL the request was sent to, if any."""
    return scope.get(_TRAJECTORY)


def recorded_policy(default: Policy, asked: History, beam_search: bool) -> Policy:
    """The default policy in a trajectory. Raises `Refusal` for a request that could not be recorded."""
    if asked.tokens is Tokens.CANONICAL or asked.stop_words is StopWords.DROP:
        raise Refusal(
            "A trajectory runs under `sampled`, so `history` cannot be `canonical` or `drop`.", "history"
        )
    if beam_search:
        raise Refusal("Beam search samples nothing, so a trajectory cannot record it.", "use_beam_search")
    stop_words = StopWords.TEMPLATE if default.stop_words is StopWords.DROP else default.stop_words
    return replace(default, stop_words=stop_words, tokens=Tokens.SAMPLED)


class TrajectoryPaths:
    """Moves a trajectory's id from the path to the scope. Runs after the API key check, before `Intake`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        below = _BELOW.fullmatch(get_route_path(scope)) if scope["type"] == "http" else None
        if below is None:
            return await self._app(scope, receive, send)
        # The router would answer a trailing slash with a redirect to plain `/v1`, which records nothing.
        route = below["route"].rstrip("/")
        try:
            await _check(scope, below["id"], route)
        except Refusal as refusal:
            return await error_response(refusal, route)(scope, receive, send)
        path = scope["path"].removesuffix(below[0]) + route
        inner = {**scope, "path": path, "raw_path": None, _TRAJECTORY: below["id"]}
        return await self._app(inner, receive, send)


async def _check(scope: Scope, trajectory_id: str, route: str) -> None:
    gateway: Gateway = scope["app"].state.turnstile
    if gateway.sessions is None:
        raise Refusal("A trajectory needs a store, and this server runs without one.")
    if not _SERVED.fullmatch(route):
        raise Refusal("A trajectory records chat completions, responses and messages, and no other API.")
    if not (scope["method"] == "POST" and route in APIS):  # A turn opens its trajectory itself.
        await gateway.sessions.trajectories.open(owner_of(Headers(scope=scope), gateway), trajectory_id)
