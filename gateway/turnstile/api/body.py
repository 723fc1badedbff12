"""Reading a request's body within limits, so that no body can hold up the event loop."""

import asyncio
import json
from collections.abc import Iterator
from http import HTTPStatus
from itertools import accumulate
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from turnstile.api.counts import values_in
from turnstile.errors import Refusal
from turnstile.settings import Settings

_SLICE = 2**19
_LONGEST_NUMBER = 32
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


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


async def parse_json(raw: bytes, charset: str | None, limits: Settings) -> Any:
    """Parsing cannot be interrupted, so first the shape is measured, in slices that can."""
    try:
        raw = _as_utf8(raw, charset)
        for _ in _measure(raw, limits):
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
            raw.decode()  # Clients label UTF-8 as Latin-1 more often than they send it.
        except UnicodeDecodeError:
            encoding = "cp1252"
    return raw if encoding == "utf-8" else raw.decode(encoding).encode()


def _measure(raw: bytes, limits: Settings) -> Iterator[None]:
    """Refuse JSON that is too deep or has too many parts. Yields between slices."""
    depth = containers = values = 0
    in_string = escaped = False
    for start in range(0, len(raw), _SLICE):
        if start:
            yield
        piece = raw[start + escaped : start + _SLICE].replace(b"\\\\", b"")
        escaped = piece.endswith(b"\\")
        stretches = piece.replace(b'\\"', b"").split(b'"')
        structure = b"".join(stretches[in_string::2]).translate(None, b" \t\r\n")
        in_string ^= len(stretches) % 2 == 0

        brackets = structure.translate(None, _NOT_BRACKETS)
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        containers += brackets.count(b"[") + brackets.count(b"{")
        # A very long number costs more to parse than a short one.
        values += max(values_in(structure.decode("latin-1")), len(structure) // _LONGEST_NUMBER)
        for count, limit, what in (
            (max(depths), limits.max_json_depth, "levels of nesting"),
            (containers, limits.max_json_containers, "objects and arrays"),
            (values, limits.max_json_values, "values"),
        ):
            if count > limit:
                raise Refusal(f"The request body has more than this server's limit of {limit} {what}.")
