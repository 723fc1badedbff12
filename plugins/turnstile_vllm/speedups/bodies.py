"""Giving FastAPI the body that intake has already parsed, so that it is not parsed twice."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request

from turnstile.api.intake import PARSED_BODY
from turnstile_vllm import hooks
from turnstile_vllm.hooks import Hook
from turnstile_vllm.speedups import Serving


class Bodies:
    async def json(self, parse: Callable[[Request], Awaitable[Any]], request: Request) -> Any:
        """The parsed body is handed over only once, because vLLM's validators change it in place."""
        raw, body = request.scope.pop(PARSED_BODY, (None, None))
        return body if raw == await request.body() else await parse(request)


HOOKS = (
    Hook(
        "starlette.requests:Request.json",
        "",
        Bodies.json,
        "A middleware can pass on only a body's bytes, and not its parsed form.",
    ),
)


def apply(serving: Serving) -> None:
    hooks.install(Bodies(), table=HOOKS)
