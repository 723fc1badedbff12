"""Sparing FastAPI the parsing of a body that intake has parsed already."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request

from turnstile.api.intake import PARSED_BODY
from turnstile_vllm import hooks
from turnstile_vllm.hooks import Hook
from turnstile_vllm.speedups import Serving


class Bodies:
    async def json(self, parse: Callable[[Request], Awaitable[Any]], request: Request) -> Any:
        """It is handed over once, since vLLM's validators change it."""
        raw, body = request.scope.pop(PARSED_BODY, (None, None))
        return body if raw == await request.body() else await parse(request)


HOOKS = (Hook("starlette.requests:Request.json", "", Bodies.json, "A middleware can pass on only bytes."),)


def apply(serving: Serving) -> None:
    hooks.install(Bodies(), table=HOOKS)
