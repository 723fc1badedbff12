"""Loaded into a server by `--middleware`, for what no client can see or cause."""

import asyncio

from starlette.responses import JSONResponse
from vllm.v1.engine.core_client import AsyncMPClient

from turnstile.inflight.turn import Turn
from turnstile.stops.endings import Cause
from turnstile.stops.matcher import Matcher
from turnstile_vllm.rescue import Rescue
from turnstile_vllm.speedups.runs import Feed

POISON = "\N{SKULL AND CROSSBONES}"


def _cancel(turn):
    turn.abort(Cause.CANCELLED)


class Inside:
    """Adds two routes for tests, and injects faults.

    `/tables` gives the sizes of the server's tables of requests, and `/short-cuts` how many runs the fast
    paths have taken. Matching fails on `POISON`. A request whose `X-Request-Id` begins with "gap-" is
    cancelled just as its looping thought is closed. If the id begins with "lost-", sending its sequel fails.
    """

    def __init__(self, app):
        self.app = app
        feed = Matcher.feed

        def faulty(matcher, piece, **how):
            if piece == POISON:
                raise RuntimeError("a fault in matching")
            return feed(matcher, piece, **how)

        Matcher.feed = faulty
        close_thought = Turn._close_thought

        def cancelling(turn, choice):
            if (turn.request_id or "").startswith("gap-"):
                asyncio.get_running_loop().call_soon(_cancel, turn)
            return close_thought(turn, choice)

        Turn._close_thought = cancelling
        add_request, go_on, self.sequels = AsyncMPClient.add_request_async, Rescue.go_on, {}

        async def losing(self, request):  # The start-up check needs these parameter names.
            if "lost-" in request.request_id and request.request_id.endswith("-closed"):
                raise OSError("A fault that a test asked for.")
            await add_request(self, request)

        def watched(rescue, *args):
            self.sequels = rescue._sequels
            go_on(rescue, *args)

        AsyncMPClient.add_request_async, Rescue.go_on = losing, watched
        self.runs, run = 0, Feed.run

        def counted(*args):
            self.runs += 1
            return run(*args)

        Feed.run = counted

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/short-cuts":
            return await JSONResponse(self.runs)(scope, receive, send)
        if scope.get("path") != "/tables":
            return await self.app(scope, receive, send)
        state = scope["app"].state
        outputs = state.engine_client.output_processor
        tables = {
            "turns": state.turnstile.inflight,
            "requests": outputs.request_states | self.sequels,
            "parents": outputs.parent_requests,
            "ids": outputs.external_req_ids,
        }
        return await JSONResponse({name: len(table) for name, table in tables.items()})(scope, receive, send)
