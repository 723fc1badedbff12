"""The check's calls to the server. It remembers what they left running or stored, to clear that away."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from time import monotonic
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx

from turnstile.cli.check.replies import SeenReply
from turnstile.cli.errors import Failure, Refused
from turnstile.cli.remote import Address, Events

_CONVERSATIONS = "/v1/conversations"
_REPLICAS = 16
"""How many calls to send at once, in the hope that one reaches each replica or API process."""


class Client:
    def __init__(self, http: httpx.AsyncClient, address: Address, timeout: float) -> None:
        """`timeout` applies to the calls that do not wait in the engine's queue."""
        self._http = http
        self._address = address
        self._timeout = timeout
        self._replies: list[SeenReply] = []
        self._mark = {"turnstile_check": uuid4().hex}
        self.stored: list[str] = []
        """The conversations that have not been deleted yet."""
        self.unanswered = 0
        """How many requests to create a conversation got no clear answer, and so may have created one."""

    async def call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self._address.read(await self._send(method, path, body))

    async def text(self, path: str) -> str:
        self._address.check(response := await self._send("GET", path))
        return response.text

    async def _send(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> httpx.Response:
        # httpx's own timeouts start again at every byte, so they do not limit the whole call.
        try:
            async with asyncio.timeout(self._timeout):
                with self._address.reaching():
                    return await self._http.request(method, path, json=body)
        except TimeoutError:
            call = f"{method} {self._address.url}{path}"
            raise Failure(f"No answer came to {call} within {self._timeout:.0f} s.") from None

    async def respond(self, body: Mapping[str, Any]) -> dict[str, Any]:
        with self._address.reaching():
            return self._address.read(await self._http.post("/v1/responses", json=body))

    def chat(self, body: Mapping[str, Any]) -> SeenReply:
        self._replies.append(reply := SeenReply(partial(self._read, body)))
        return reply

    async def _read(self, body: Mapping[str, Any], reply: SeenReply) -> None:
        address, events, headers = self._address, Events(), {"X-Request-Id": reply.request_id}
        with address.reaching():
            async with self._http.stream(
                "POST", "/v1/chat/completions", json=body, headers=headers
            ) as response:
                if not (response.is_success and body["stream"]):
                    await response.aread()
                    reply.is_over = True
                    reply.take(address.read(response), monotonic(), address.quote)
                else:
                    async for chunk in response.aiter_bytes():
                        at = monotonic()
                        for event in events.feed(chunk):
                            reply.take(event, at, address.quote)
        if reply.finish_reason is None:
            raise Failure("The connection was closed before the reply had ended.")

    async def cancel(self, reply: SeenReply) -> bool:
        """Whether the server had the request. Raises `Refused` if anything but Turnstile answers."""
        try:
            await self.call("POST", f"/v1/requests/{quote(reply.name, safe='')}/cancel")
        except Refused as refusal:
            if refusal.status == HTTPStatus.NOT_FOUND and "live request" in refusal.reason:
                return False
            raise
        return True

    async def cancel_anywhere(self, reply: SeenReply) -> bool:
        """Without a shared store a cancel stays in one process, so send many, each on its own connection."""
        answers = await asyncio.gather(
            *(self.cancel(reply) for _ in range(_REPLICAS)), return_exceptions=True
        )
        errors = [answer for answer in answers if isinstance(answer, BaseException)]
        if errors and True not in answers:
            raise errors[0]
        return True in answers

    async def new_conversation(self, *messages: Mapping[str, str]) -> str:
        self.unanswered += 1
        try:
            made = await self.call("POST", _CONVERSATIONS, {"items": messages, "metadata": self._mark})
        except Refused as refusal:
            self.unanswered -= refusal.status < HTTPStatus.INTERNAL_SERVER_ERROR
            raise
        self.stored.append(str(made["id"]))
        self.unanswered -= 1
        return self.stored[-1]

    async def end_replies(self) -> None:
        """Hang up on every reply. A proxy may hide that, so also cancel those that may still be running."""
        replies, self._replies = self._replies, []
        await asyncio.gather(*(reply.hang_up() for reply in replies))
        await asyncio.gather(
            *(self.cancel(one) for one in replies if not one.is_over), return_exceptions=True
        )

    async def delete_conversations(self) -> int:
        """Returns how many were deleted. The others remain in `stored`."""
        if self.unanswered:
            with suppress(Failure, LookupError, TypeError):
                newest = (await self.call("GET", f"{_CONVERSATIONS}?limit=100"))["data"]
                marked = [one["id"] for one in newest if one["metadata"] == self._mark]
                self.stored, self.unanswered = list(dict.fromkeys([*self.stored, *marked])), 0
        return sum(await asyncio.gather(*map(self._delete, self.stored)))

    async def _delete(self, conversation: str) -> bool:
        # If the replicas share no store, only the replica that made a conversation can delete it.
        for tries in (1, _REPLICAS):
            calls = [self.call("DELETE", f"{_CONVERSATIONS}/{conversation}") for _ in range(tries)]
            if any(isinstance(one, dict) for one in await asyncio.gather(*calls, return_exceptions=True)):
                self.stored.remove(conversation)
                return True
        return False
