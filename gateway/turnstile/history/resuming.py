"""The prompt that continues a cut reply: the prompt that the reply had, and then its text so far."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from turnstile.history.messages import Message
from turnstile.history.prompt import Prompt
from turnstile.history.template import Template

_CUT = "is_cut"


async def resume(
    build: Callable[[Sequence[Message], Template], Awaitable[Prompt]],
    messages: Sequence[Message],
    template: Template,
    reply: Message,
    text: str,
) -> Prompt:
    """Build the prompt that continues `reply`, of which the model has written `text`.

    `messages` are those before the reply, and `template` writes the generation prompt after them.
    """
    resuming = _Resuming(template, text)
    prompt = await build([*messages, {**reply, _CUT: True}], resuming)
    if prompt.text is None and prompt.ids is None:
        prompt = replace(prompt, text=await resuming.render(prompt.messages))
    return replace(prompt, messages=prompt.messages[:-1])


@dataclass(frozen=True, slots=True)
class _Resuming:
    """A template that renders the cut reply as the generation prompt followed by `text`.

    To the history policy, it looks like any template that leaves its last message open.
    """

    template: Template
    text: str
    continues = True

    @property
    def fingerprint(self) -> str:
        return self.template.fingerprint

    async def render(self, messages: Sequence[Message]) -> str | None:
        if not messages[-1].get(_CUT):
            return await self.template.render(messages)
        prompt = await self.template.render(messages[:-1])
        return prompt and prompt + self.text

    async def encode(self, text: str) -> list[int]:
        return await self.template.encode(text)
