"""Loaded into a server by `--middleware`, for what no client can see or cause."""

from unittest import mock

from starlette.responses import JSONResponse

from turnstile.stops.matcher import Matcher
from turnstile_vllm import plain

POISON = "\N{SKULL AND CROSSBONES}"


class Inside:
    """Serves the sizes of its /tables and a count of /short-cuts, and makes matching fail on `POISON`."""

    def __init__(self, app):
        self.app = app
        feed = Matcher.feed

        def faulty(matcher, piece, **how):
            if piece == POISON:
                raise RuntimeError("a fault in matching")
            return feed(matcher, piece, **how)

        Matcher.feed = faulty
        self.short_cuts = plain.encode_basestring = mock.Mock(wraps=plain.encode_basestring)

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/short-cuts":
            return await JSONResponse(self.short_cuts.call_count)(scope, receive, send)
        if scope.get("path") != "/tables":
            return await self.app(scope, receive, send)
        state = scope["app"].state
        outputs = state.engine_client.output_processor
        tables = {
            "turns": state.turnstile.inflight,
            "requests": outputs.request_states,
            "parents": outputs.parent_requests,
            "ids": outputs.external_req_ids,
        }
        return await JSONResponse({name: len(table) for name, table in tables.items()})(scope, receive, send)
