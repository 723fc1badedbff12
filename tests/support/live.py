"""Requests that are still running."""

from contextlib import contextmanager
from uuid import uuid4

from tests.support.apis import PATHS, ask_later, request_body
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.sockets import raw_request

ENDLESS = 7000


def live(server, name, headers=None):
    """The entry of `GET /v1/requests` for this `X-Request-Id`, if there is one."""
    listed = server.http.get("/v1/requests", headers=headers).json()["data"]
    return next((entry for entry in listed if entry["request_id"] == name), None)


class Running:
    """A slow request, from the moment that the engine has it. `answer` is a future."""

    def __init__(self, server, api="chat", *pieces, name=None, headers=None, step_ms=20, **fields):
        self.name = name or uuid4().hex
        self.script = say(*pieces or ("Hi",), step_ms=step_ms)
        self._server = server
        self._headers = {"X-Request-Id": self.name, **(headers or {})}
        fields.setdefault("max_tokens", ENDLESS)
        self.answer = ask_later(server, api, self.script, headers=self._headers, **fields)

    def entry(self, *, tokens=1):
        """Waits until it has been handed to the engine, and has made so many tokens."""

        def reached():
            assert not self.answer.done(), self.answer.result()
            entry = live(self._server, self.name, self._headers)
            return entry and entry["prompt_tokens"] and entry["generated_tokens"] >= tokens and entry

        return eventually(reached)

    def cancel(self, server=None):
        response = (server or self._server).http.post(
            f"/v1/requests/{self.name}/cancel", headers=self._headers
        )
        assert response.status_code == 200, response.text
        return self.answer.result()


@contextmanager
def hanging_up(server, api, script, *, tokens=2, headers=None, **fields):
    """Gives the id of an endless reply once it has so many `tokens`, and hangs up on leaving."""
    name, body = uuid4().hex, request_body(api, script, max_tokens=ENDLESS, **fields)

    def reached():
        entry = live(server, name)
        return entry and entry["prompt_tokens"] and entry["generated_tokens"] >= tokens and entry["id"]

    with raw_request(server, PATHS[api], body, headers={"X-Request-Id": name, **(headers or {})}):
        yield eventually(reached)


@contextmanager
def engine_full(server, seats=16):
    """Every seat is taken, so that another request has to queue."""
    filler = Running(server, n=seats)
    filler.entry(tokens=2 * seats)
    try:
        yield
    finally:
        filler.cancel()
