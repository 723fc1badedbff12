"""A chat's reply, as it arrives."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from time import monotonic
from typing import Any
from uuid import uuid4

from turnstile.cli.errors import Refused


@dataclass(frozen=True, slots=True)
class _Piece:
    """One event of a stream, or all of an unstreamed reply. The server may put several tokens in one."""

    at: float
    ids: list[int]
    thought: str
    answer: str


class SeenReply:
    """A reply as the client has seen it so far.

    `read` sends the request and fills this object in. It runs as a task, so that the check can meanwhile
    cancel the request or hang up.
    """

    def __init__(self, read: Callable[["SeenReply"], Awaitable[None]]) -> None:
        self.request_id = f"turnstile-check-{uuid4().hex}"
        self.name = self.request_id
        """The id to cancel by. A proxy may replace X-Request-Id, so this becomes the reply's own id."""
        self.sent_at = monotonic()
        self.pieces: list[_Piece] = []
        self.prompt: list[int] = []
        self.usage: Mapping[str, Any] = {}
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.fallback: str | None = None
        self.is_over = False
        """Whether the server is known to be done with it."""
        self._begun = asyncio.Event()
        self._reading = asyncio.ensure_future(read(self))
        self._reading.add_done_callback(lambda _: self._begun.set())

    def take(self, event: Mapping[str, Any], at: float, quote: Callable[[object], str]) -> None:
        if error := event.get("error"):
            self.is_over, code = True, error.get("code")
            status = code if isinstance(code, int) else HTTPStatus.INTERNAL_SERVER_ERROR
            raise Refused(f"The reply failed: {quote(error['message'])}", status, error["message"])
        self.name = event.get("id") or self.name
        self.prompt = event.get("prompt_token_ids") or self.prompt
        self.usage = event.get("usage") or self.usage
        self.fallback = event.get("history_fallback") or self.fallback
        for choice in event["choices"]:
            said = choice.get("message") or choice.get("delta") or {}
            thought = said.get("reasoning") or said.get("reasoning_content") or ""
            piece = _Piece(at, choice.get("token_ids") or [], thought, said.get("content") or "")
            if reason := choice.get("finish_reason"):
                self.finish_reason, self.stop_reason, self.is_over = reason, choice.get("stop_reason"), True
            # Even the event that only names the role counts, because vLLM sends it with the first token.
            self.pieces.append(piece)
            self._begun.set()

    async def begins(self, seconds: float) -> bool:
        """Whether its first token comes within that time."""
        waiting = asyncio.ensure_future(self._begun.wait())
        try:
            await asyncio.wait([waiting], timeout=seconds)
        finally:
            waiting.cancel()
        await self.ends(0)
        return bool(self.pieces)

    async def ends(self, seconds: float | None) -> bool:
        """Whether it ends within that time. Raises whatever went wrong with it."""
        await asyncio.wait([self._reading], timeout=seconds)
        if not self._reading.done() or self._reading.cancelled():
            return False
        self._reading.result()
        return True

    async def hang_up(self) -> None:
        self._reading.cancel()
        await asyncio.gather(self._reading, return_exceptions=True)

    @property
    def ids(self) -> list[int]:
        return [token for piece in self.pieces for token in piece.ids]

    @property
    def tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.ids) or len(self.pieces[1:]))

    @property
    def thought(self) -> str:
        return "".join(piece.thought for piece in self.pieces)

    @property
    def answer(self) -> str:
        return "".join(piece.answer for piece in self.pieces)

    @property
    def ending(self) -> str:
        return f"finish_reason {self.finish_reason!r} and stop_reason {self.stop_reason!r}"
