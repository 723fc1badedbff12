"""Loaded into a server by `--middleware`, for the two things that no client can see or cause."""

from starlette.responses import JSONResponse

from turnstile.stops.matcher import Matcher

POISON = "\N{SKULL AND CROSSBONES}"


class Inside:
    """Serves the sizes of the server's tables at /tables, and makes the matcher fail on `POISON`."""

    def __init__(self, app):
        self.app = app
        feed = Matcher.feed

        def faulty(matcher, piece, **how):
            if piece == POISON:
                raise RuntimeError("a fault in matching")
            return feed(matcher, piece, **how)

        Matcher.feed = faulty

    async def __call__(self, scope, receive, send):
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
