"""Requests that came with an `Idempotency-Key`.

Each one that stored something leaves a folder, `repeat:HASH`, for a day or for `store_ttl` if that is less:

    request    a hash of the request's path and body
    result     the `Result` that a repeat is answered with; deleted along with any item that it may quote
    owner

The folder is part of the same write as what the request stores, so either both are there or neither is.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from turnstile.errors import Refusal
from turnstile.sessions.codec import decode, encode, folder_of
from turnstile.sessions.leases import Lease
from turnstile.sessions.stores import Change, Store
from turnstile.sessions.writes import Write
from turnstile.settings import Settings

HEADER = "Idempotency-Key"
CLAIM = "turnstile_claim"
"""Where a request's ASGI state holds its `Claim`."""

_TTL = 86400.0
_POLL = 0.1

Result = Mapping[str, Any]
"""What a repeat is answered with. It has one of these keys:

    body        the JSON that was sent
    chunks      the chunks of a streamed chat completion
    response    the id and version of a stored response
"""


@dataclass(frozen=True, slots=True)
class Claim:
    """The right to carry out the request under its key. The caller must give up the `lease` afterwards."""

    folder: str
    lease: Lease
    _store: Store
    _put: Mapping[str, bytes]
    _ttl: float

    async def recording(self, result: Result, outdated: bool) -> Write:
        """The write that records `result`, to be joined to the write of what the request stores."""
        place = self.folder, "request"
        if outdated and await self._store.read([place]) != [None]:
            raise Refusal(
                f"Another request with this {HEADER} was stored first; send it again to get that result.",
                status=HTTPStatus.CONFLICT,
            )
        change = Change(self.folder, put={**self._put, "result": encode(result)}, ttl=self._ttl)
        return Write([change], {place: None}, keyed=True)


def without_result(folder: str) -> Change:
    return Change(folder, remove=["result"])


class Repeats:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    async def claim(self, owner: str, key: str, request: bytes) -> Claim | Result:
        """The result of the first request with this key, or a `Claim` if there has been none.

        If the first request is still running, this waits for it.
        """
        folder = folder_of("repeat", owner, key)
        lease = Lease(self._store, folder, self._settings.lock_time)
        while (result := await self._result(folder, request)) is None:
            if not await lease.take():
                await asyncio.sleep(_POLL)
                continue
            try:
                result = await self._result(folder, request)  # The first request may have ended just now.
            except BaseException:
                await lease.give_up()
                raise
            if result is None:
                put = {"request": request, "owner": owner.encode()}
                return Claim(folder, lease, self._store, put, min(_TTL, self._settings.store_ttl))
            await lease.give_up()
            break
        return result

    async def _result(self, folder: str, request: bytes) -> Result | None:
        first, stored = await self._store.read([(folder, "request"), (folder, "result")])
        if first is None:
            return None
        if first != request:
            raise Refusal(
                f"This {HEADER} was used for a different request.", status=HTTPStatus.UNPROCESSABLE_ENTITY
            )
        if stored is None:
            raise Refusal(
                f"The first request with this {HEADER} was stored, but its result has been deleted.",
                status=HTTPStatus.NOT_FOUND,
            )
        result: Result = decode(stored)
        return result
