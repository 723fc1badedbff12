"""Trying each history policy on a template when its profile is derived.

Every request checks its own prompt, and falls back if it must. These checks only warn the operator beforehand
that it will happen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from turnstile.history import closers, sampled
from turnstile.history.messages import Message
from turnstile.history.policy import StopWords
from turnstile.history.scenes import ASK, ASK_2, REPLY, RULE, TOOLS, Stage, chat

if TYPE_CHECKING:
    from turnstile.history.profile import Profile


@dataclass(frozen=True, slots=True)
class _StageTemplate:
    """A `Stage` with the interface of a request's `Template`. No check reads ids, so `encode` is a dummy."""

    stage: Stage
    tools: bool
    continues = False
    fingerprint = ""

    async def render(self, messages: Sequence[Message]) -> str | None:
        return await self.stage(messages, prompt=True, tools=TOOLS if self.tools else None)

    async def encode(self, text: str) -> list[int]:
        return list(map(ord, text))


async def check_policies(stage: Stage, profile: Profile) -> list[str]:
    """A sentence for each case in which a policy will fall back."""
    doubts = []
    template = _StageTemplate(stage, tools=bool(await stage.with_tools()))
    rules = [{"role": "system", "content": RULE}]
    if RULE not in (await template.render([*rules, *chat(ASK)]) or ""):
        rules = []
    messages = [*rules, *chat(ASK, REPLY, ASK_2)]
    reply, dropped = range(len(rules) + 1, len(rules) + 2), closers.closer_under(StopWords.DROP, profile)

    if await closers.render(template, messages, profile, dropped) is None:
        doubts.append(
            "The chat template does not close every reply alike, so `drop` falls back to `template`."
        )
    if await sampled.text_after(template, messages, reply, profile, None) is None:
        doubts.append(
            "The chat template does not simply append a new question; most likely it moves the system "
            "message or the tools down to it. Where it does, `sampled` falls back to `canonical`."
        )
    turn = await stage.tool_turn()
    if turn and await sampled.text_after(template, turn.messages, range(1, 2), profile, None) is None:
        doubts.append(
            "The chat template does not simply append tool results to their call, so after them `sampled` "
            "falls back to `canonical`."
        )
    return doubts
