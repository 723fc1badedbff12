"""Whether this server should get traffic, and what it derived about its model."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from turnstile.api.routes.dependencies import TheGateway

router = APIRouter(tags=["turnstile"])


@router.get("/ready", responses={503: {"description": "Draining, paused, sleeping, scaling, stuck or dead."}})
async def ready(gateway: TheGateway) -> JSONResponse:
    """The readiness probe: whether this server should be sent requests. If not, `status` says why."""
    draining = "draining" if gateway.inflight.draining else None
    trouble = draining or gateway.engine_trouble() or gateway.engine.suspension()
    return JSONResponse({"status": trouble or "ready"}, 503 if trouble else 200)


@router.get("/live", responses={503: {"description": "The engine is stuck or dead."}})
async def live(gateway: TheGateway) -> JSONResponse:
    """The liveness probe: fails if the server needs a restart. It never fails during a drain."""
    trouble = None if gateway.inflight.draining else gateway.engine_trouble()
    return JSONResponse({"status": trouble or "live"}, 503 if trouble else 200)


@router.get("/v1/turnstile/profile")
async def profile(gateway: TheGateway) -> dict[str, Any]:
    """The stops and history rules derived for this model, and where each came from."""
    settings = gateway.settings
    return {
        "object": "turnstile.profile",
        "model": gateway.model.source,
        **gateway.model.profile.as_dict(),
        "leftovers": gateway.model.profile.leftovers,
        "history": settings.history.model_dump(),
        "default_stops": settings.model_dump(include={"stop", "stop_regex", "stop_token_ids"}),
    }
