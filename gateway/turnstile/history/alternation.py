"""Rendering a question that follows no reply, on a template that expects the roles to alternate.

A reply that was cut before its first token is not kept. So a question can directly follow another question,
or tool results. Most templates render that correctly, and we leave them alone. The others refuse it, lose one
of the messages, or write an empty reply in between, which the model then imitates. For those templates we
*mend* the order of roles:

    two questions in a row       become one, with a blank line between them
    a question after results     is rendered after a filler reply, which we then remove from the text

A filler can only be removed from text. vLLM builds some prompts without going through a text: those with
media, and those of a tokenizer that has no text template. In such a prompt, the question is appended to the
last result instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from turnstile.history.layout import Layout
from turnstile.history.messages import INSTRUCTIONS, Message, joined
from turnstile.history.scenes import ASK, ASK_2, ASK_3, ASK_4, REPLY, RESULT_2, Rendering, Stage, chat
from turnstile.history.template import TAG, Template

_FILLER = f"F{TAG[:0:-1]}"


@dataclass(frozen=True, slots=True)
class Alternation:
    """Which orders of roles must be mended for a template, and how. By default, none."""

    joins_questions: bool = False
    """Whether the template cannot render two questions in a row."""
    separates_results: bool = False
    """Whether the template cannot render a question directly after tool results."""
    filler: Message | None = None
    """A reply to put between the results and the question. None if it is not needed, or would not work."""
    filler_text: str = ""
    """All the text that the template writes for the filler, including its header and its closer."""

    @property
    def mends(self) -> list[str]:
        """The orders of roles that the template does not render as they are."""
        needs = {
            "two questions in a row": self.joins_questions,
            "a question after results": self.separates_results,
        }
        return [order for order, needed in needs.items() if needed]

    def mended(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages, joined where necessary so that the template renders them all. No filler is added."""
        messages = self._with_questions_joined(messages)
        return _joined_into_results(messages) if self.separates_results else messages

    def needs_filler(self, messages: Sequence[Message]) -> bool:
        return self.filler is not None and bool(_questions_after("tool", messages))

    def around(self, template: Template) -> Template:
        """`template`, wrapped so that it renders any order of roles."""
        return _MendingTemplate(template, self) if self.mends else template

    async def _render(self, template: Template, messages: Sequence[Message]) -> str | None:
        if self.filler is not None and self.needs_filler(messages):
            filled = list(self._with_questions_joined(messages))
            for result, _ in reversed(_questions_after("tool", filled)):
                filled.insert(result + 1, self.filler)
            text = (await template.render(filled) or "").replace(self.filler_text, "")
            if text and _FILLER not in text:
                return text
        return await template.render(self.mended(messages))

    def _with_questions_joined(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self.joins_questions:
            return messages
        kept = dict(enumerate(messages))
        for first, second in _questions_after("user", messages):
            kept[second] = joined(kept.pop(first), kept[second])
        return list(kept.values())


@dataclass(frozen=True, slots=True)
class _MendingTemplate:
    template: Template
    alternation: Alternation

    @property
    def continues(self) -> bool:
        return self.template.continues

    @property
    def fingerprint(self) -> str:
        return self.template.fingerprint

    async def render(self, messages: Sequence[Message]) -> str | None:
        return await self.alternation._render(self.template, messages)

    async def encode(self, text: str) -> list[int]:
        return await self.template.encode(text)


def _questions_after(role: str, messages: Sequence[Message]) -> list[tuple[int, int]]:
    """The index of each message of `role` that a question follows, paired with the index of that question.

    An instruction between the two does not separate them, because vLLM or the template may move it elsewhere.
    """
    roles = [
        (at, each.get("role")) for at, each in enumerate(messages) if each.get("role") not in INSTRUCTIONS
    ]
    return [(at, later) for (at, one), (later, other) in pairwise(roles) if (one, other) == (role, "user")]


def _joined_into_results(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each question that follows tool results appended to the last of those results."""
    kept: list[Message] = []
    result = None
    for message in messages:
        role = message.get("role")
        if role == "user" and result is not None:
            kept[result] = joined(kept[result], message)
            continue
        if role not in INSTRUCTIONS:
            result = len(kept) if role == "tool" else None
        kept.append(message)
    return kept


async def read_alternation(stage: Stage, layout: Layout) -> Alternation:
    """Find out which orders of roles the template cannot render, and what it writes for a filler."""
    joins = not await _renders_two_questions(stage)
    if (turn := await stage.tool_turn()) is None:
        return Alternation(joins)
    if _has_question(await stage.ongoing(*turn.messages, *chat(ASK_2), tools=True)):
        return Alternation(joins)

    filled = await stage.ongoing(*turn.messages, *chat(ASK, REPLY, ASK_2)[1:], tools=True)
    finished = await stage.finished(*turn.messages, tools=True)
    result_closer = finished.after(RESULT_2).removesuffix(layout.trailer)
    before, after = filled.before(REPLY), filled.after(REPLY)
    if filled.words[-3:] != [RESULT_2, REPLY, ASK_2] or not (
        before.startswith(result_closer) and after.startswith(layout.closer)
    ):
        return Alternation(joins, separates_results=True)
    filler = {**stage.reply_fields, "role": "assistant", "content": _FILLER}
    return Alternation(joins, True, filler, before.removeprefix(result_closer) + _FILLER + layout.closer)


def _has_question(rendering: Rendering) -> bool:
    return RESULT_2 in rendering and rendering.words[-1] == ASK_2


async def _renders_two_questions(stage: Stage) -> bool:
    """Whether the template keeps both questions, separates them, and opens no reply between them."""
    plain = await stage.plain()
    doubled = await stage.ongoing(*chat(ASK), *chat(ASK_2, REPLY, ASK_3), *chat(ASK_4))
    if doubled.words != [ASK, ASK_2, REPLY, ASK_3, ASK_4]:
        return False
    header = plain.after(ASK).strip()
    # In Mistral's templates `[/INST]` is the whole header of a reply. But it only closes the question that
    # `[INST]` opened, so between two questions it does not mean that an empty reply was written.
    closes_question = "/" in header and header.replace("/", "") in plain.before(ASK)
    gaps = doubled.after(ASK), doubled.after(ASK_3)
    opens_reply = bool(header) and not closes_question and any(header in gap for gap in gaps)
    return all(gaps) and not opens_reply
