"""Reading a request's body within limits, so that no body can hold up the event loop."""

import asyncio
import json
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from turnstile.api.sizes import sizes
from turnstile.errors import Refusal
from turnstile.settings import Settings

_SLICE = 2**19
_LINGER_SECONDS = 2
"""How long to wait for each further chunk of a body that has been refused."""


async def read_body(headers: Headers, receive: Receive, limits: Settings) -> bytes:
    """Raises `ClientDisconnect` if the client leaves first."""
    too_large = Refusal(
        f"The request body is larger than this server's limit of {limits.max_body_size:d} bytes.",
        status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    )
    if int(headers.get("content-length", 0)) > limits.max_body_size:
        raise too_large
    chunks, size, more = [], 0, True
    try:
        async with asyncio.timeout(limits.max_body_time):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                if size > limits.max_body_size:
                    raise too_large
                more = message.get("more_body", False)
    except TimeoutError:
        raise Refusal(
            f"The request body did not arrive within {limits.max_body_time:g} s.",
            status=HTTPStatus.REQUEST_TIMEOUT,
        ) from None
    return b"".join(chunks)


def lingering(send: Send, receive: Receive, limits: Settings) -> Send:
    """Wrap `send` for a refusal that closes the connection while the client may still be sending its body.

    Closing a socket with unread data resets it, and many clients then never see the answer. So the rest
    of the body is read and thrown away, after the answer has been sent and before the connection is closed.
    """

    async def send_and_linger(message: Message) -> None:
        if message["type"] != "http.response.body":
            return await send(message)
        await send({**message, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.max_body_time):
                while (await asyncio.wait_for(receive(), _LINGER_SECONDS)).get("more_body"):
                    pass
        return await send({"type": "http.response.body"})

    return send_and_linger


async def parse_json(raw: bytes, charset: str | None, limits: Settings) -> Any:
    """Parsing blocks the event loop, so the body is first checked against the limits, a slice at a time."""
    try:
        raw = _as_utf8(raw, charset)
        for size in sizes(raw, _SLICE):
            if excess := size.excess(limits):
                raise Refusal(f"The request body has {excess}.")
            if len(raw) > _SLICE:
                await asyncio.sleep(0)
        return json.loads(raw)
    except Refusal:
        raise
    except ValueError as error:
        raise Refusal(f"The request body is not valid JSON: {error}.") from None


def _as_utf8(raw: bytes, charset: str | None) -> bytes:
    encoding: str = json.detect_encoding(raw)
    if encoding == "utf-8" and charset in ("iso-8859-1", "latin-1", "latin1", "windows-1252", "cp1252"):
        try:
            raw.decode()  # Most bodies that are labelled as Latin-1 are really UTF-8.
        except UnicodeDecodeError:
            encoding = "cp1252"
    return raw if encoding == "utf-8" else raw.decode(encoding).encode()
