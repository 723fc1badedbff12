"""Adding the gateway to a FastAPI app. Before it serves, the app needs a `Gateway` at `state.turnstile`."""

from fastapi import FastAPI, Request, Response
from starlette._utils import get_route_path

from turnstile.api.errors import error_response
from turnstile.api.intake import Intake
from turnstile.api.openapi import document_fields
from turnstile.api.recorded import TrajectoryPaths
from turnstile.api.routes import ROUTERS
from turnstile.errors import Refusal


def install(app: FastAPI) -> None:
    app.add_middleware(Intake)
    app.add_middleware(TrajectoryPaths)  # The middleware that is added last runs first.
    for router in ROUTERS:
        app.include_router(router)
    document_fields(app)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return error_response(refusal, get_route_path(request.scope))
