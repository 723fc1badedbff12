"""The routes' dependencies. All are coroutines, because FastAPI would run a plain function on a thread."""

from typing import Annotated

from fastapi import Depends, Request

from turnstile.api.owners import owner_of
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.model import MediaFault
from turnstile.sessions.repeats import CLAIM, Claim
from turnstile.sessions.sealing import Keys
from turnstile.sessions.session import Sessions


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.turnstile
    return gateway


TheGateway = Annotated[Gateway, Depends(_gateway)]


async def _owner(request: Request, gateway: TheGateway) -> str:
    return owner_of(request.headers, gateway)


async def _sessions(gateway: TheGateway) -> Sessions:
    if gateway.sessions is None:
        raise Refusal("Keeping conversations and responses needs a store, and this server runs without one.")
    return gateway.sessions


async def _claim(request: Request) -> Claim | None:
    claim: Claim | None = request.scope.get("state", {}).get(CLAIM)
    return claim


async def _media_fault(gateway: TheGateway) -> MediaFault:
    return gateway.model.media_fault


async def _keys(gateway: TheGateway) -> Keys:
    return gateway.keys


TheKeys = Annotated[Keys, Depends(_keys)]
TheMediaFault = Annotated[MediaFault, Depends(_media_fault)]
TheClaim = Annotated[Claim | None, Depends(_claim)]
Owner = Annotated[str, Depends(_owner)]
TheSessions = Annotated[Sessions, Depends(_sessions)]
