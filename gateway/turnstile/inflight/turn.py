"""A request and its reply, while they are live."""

import asyncio
import time
from collections.abc import Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from turnstile.errors import Refusal
from turnstile.history.policy import Policy
from turnstile.history.profile import Profile
from turnstile.history.prompt import Memory, Prompt
from turnstile.sessions.session import Session, Storage
from turnstile.stops.endings import Cause, Ending
from turnstile.stops.reply import Reply
from turnstile.stops.spec import Stops


class Api(StrEnum):
    CHAT = "chat.completions"
    BATCH = "chat.completions.batch"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"
    TOKENS = "tokens"
    """The routes that build a prompt only to count or show it."""


@dataclass(frozen=True, slots=True)
class Options:
    """What a request asks of Turnstile, validated and with the operator's defaults filled in."""

    stops: Stops = field(default_factory=Stops)
    policy: Policy = field(default_factory=Policy)
    storage: Storage = field(default_factory=Storage)
    max_time: float | None = None
    loop_guard: bool | None = None
    no_repeat_ngram_size: int = 0
    truncate: bool = False
    model: str = ""
    max_tokens: int | None = None
    cache_salt: str | None = None
    beam_search: bool = False
    wants_prompt_text: bool = False


@dataclass(eq=False, slots=True)
class Choice:
    """One of a turn's replies; it has several with `n` > 1 or several prompts."""

    index: int
    prompt: Sequence[int]
    reply: Reply
    engine_id: str
    engine_group: str
    """The engine's name for all the choices of one prompt."""
    admitted: bool = False
    """Whether the engine has been sent it. An abort that got there first would be lost."""
    ending: Ending | None = None


@dataclass(eq=False)
class Turn:
    api: Api
    owner: str | None
    """None on a route that no API key guards."""
    options: Options
    request_id: str | None = None
    """The caller's `X-Request-Id`."""
    state: MutableMapping[str, Any] = field(default_factory=dict)
    """The ASGI request's state."""
    created_at: float = field(default_factory=time.time)

    # Set in this order as the turn goes on.
    session: Session | None = None
    id: str | None = None
    profile: Profile | None = None
    """None for a raw completion."""
    memory: Memory | None = None
    transcript: Sequence[Mapping[str, Any]] = ()
    prompt: Prompt | None = None
    prompts_begun: int = 0
    """How many of its prompts have set out for the engine."""
    choices: list[Choice] = field(default_factory=list)
    response: Mapping[str, Any] | None = None
    """The latest state of a Responses API object."""
    done: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once `response` is final."""

    refusal: Refusal | None = None
    aborted: Cause | None = None
    client_gone: bool = False
    worker: asyncio.Task[None] | None = None
    """Carries on a background response once its request has been answered."""

    @property
    def unfinished(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.ending is None]

    @property
    def cancellable(self) -> bool:
        """Beam search is a series of one-token requests, which vLLM drives and we leave alone."""
        return self.api is not Api.TOKENS and not self.options.beam_search

    @property
    def dropped_turns(self) -> int | None:
        """How many turns truncation left out, if it was asked for."""
        return self.prompt.dropped if self.prompt and self.options.truncate else None


current_turn: ContextVar[Turn | None] = ContextVar("turnstile_turn", default=None)
"""Carries the turn through vLLM's own code, from intake to the hooks."""
