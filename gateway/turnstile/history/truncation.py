"""Dropping the oldest turns and steps of a conversation that no longer fits the context.

Whole turns go first. That does not help an agent, whose one turn can outgrow the context, and whose task
would go with that turn as soon as its user said "continue". So the last turn, and the one before it if
that is mostly steps, lose their oldest steps instead, and keep their questions and answers.

Dropping one turn or step at a time would change the start of every prompt, and with it lose the whole
prefix cache on every request. So a conversation is cut only at marks about a quarter of a context
apart. The marks are measured from its start, or from the start of the turn, so they stay put as it grows,
whatever budget each reply has, and every replica finds the same ones with no state.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from turnstile.errors import ContextFull
from turnstile.history.messages import INSTRUCTIONS, Message, text_of
from turnstile.history.steps import Step, remarks_in, steps_in
from turnstile.history.template import Template

_BYTES_PER_MESSAGE = 20  # Its header and closer.
_BYTES_PER_TOKEN = 4
_MARKS_PER_CONTEXT = (4, 16)
"""The second serves where the first leaves next to nothing, as in text that takes a token a byte."""
_STEPS_PER_MARK = (2, 1)
"""The fewest, for each of those. With a mark after every large step, no request would find its prefix."""
_REMARKS_PER_CONTEXT = 8
"""What a user said between steps that have gone may fill an eighth of the context."""

Measure = Callable[[Sequence[Message]], Awaitable[int]]
"""The length of the prompt for these messages. Past the context, any length past the context will do."""


@dataclass(frozen=True, slots=True)
class Window:
    context: int
    max_tokens: int | None

    @property
    def room(self) -> int:
        """How long the prompt may be. The reply gets what it asks for, up to half the context."""
        return self.context - min(self.max_tokens or self.context // 4, self.context // 2)


@dataclass(frozen=True, slots=True)
class Shortened:
    messages: Sequence[Message]
    turns: int = 0
    steps: int = 0
    """How many whole turns went, and how many steps of the turns that stayed."""


async def shorten(messages: Sequence[Message], window: Window, measure: Measure) -> Shortened:
    """The messages that fit. Instructions, the last question and its newest step stay even if they do not."""
    cutter = _Cutter(messages, window, measure)
    turns = await cutter.whole_turns()
    if turns < cutter.last:
        return cutter.without(turns)
    before, latest = cutter.steps_of(turns - 1), cutter.steps_of(turns)
    older = latest if await cutter.is_superseded(latest) else latest[:-1]
    if (
        before
        and await cutter.is_long(before, latest)
        and (both := await cutter.trim(turns - 1, before, older))
    ):
        return both
    return (older and await cutter.trim(turns, older)) or cutter.without(turns, older, remarks=False)


async def fit(
    messages: Sequence[Message], window: Window, template: Template
) -> tuple[Sequence[Message], int]:
    """The messages that fit if only whole turns may go, and how many went."""
    cutter = _Cutter(messages, window, measure_with(template, window))
    shortened = cutter.without(await cutter.whole_turns())
    return shortened.messages, shortened.turns


def measure_with(template: Template, window: Window) -> Measure:
    return partial(_length, template, window)


class _Cutter:
    """One transcript and the ways to cut it. A turn runs from a user's message to the next."""

    def __init__(self, messages: Sequence[Message], window: Window, measure: Measure) -> None:
        self._messages = messages
        self._window = window
        self._measure = measure
        self._starts = _turn_starts(messages)
        self._lengths: dict[tuple[int, ...], int] = {}
        self.last = len(self._starts) - 1

    def steps_of(self, turn: int) -> list[Step]:
        bounds = [*self._starts, len(self._messages)]
        return steps_in(self._messages, bounds[turn], bounds[turn + 1]) if turn >= 0 else []

    def without(self, turns: int, steps: Sequence[Step] = (), *, remarks: bool = True) -> Shortened:
        gone = {at for step in steps for at in step}
        if remarks:
            allowance = self._window.context * _BYTES_PER_TOKEN // _REMARKS_PER_CONTEXT
            gone -= remarks_in(self._messages, steps, allowance)
        start = self._starts[turns]
        kept = [
            message
            for at, message in enumerate(self._messages)
            if (at >= start and at not in gone) or message["role"] in INSTRUCTIONS
        ]
        return Shortened(kept, turns, len(steps))

    async def whole_turns(self) -> int:
        """How many have to go. If that is all but the last, the rest may still be too long."""
        sizes = [_size(self._messages[start:end]) for start, end in pairwise(self._starts)]
        return await self._first_fit([sizes], self.without)

    async def is_superseded(self, latest: Sequence[Step]) -> bool:
        """Whether the newest step overflows the context, and its user has spoken since. Then it may go."""
        if not (latest and self._messages[-1]["role"] == "user" and text_of(self._messages[-1])):
            return False
        return (
            await self._length(self.without(self.last, latest[:-1], remarks=False)) >= self._window.context
            and await self._length(self.without(self.last, latest)) <= self._window.room
        )

    async def is_long(self, before: Sequence[Step], latest: Sequence[Step]) -> bool:
        """Whether the steps of the turn before the last take over half of the room that there is for steps.

        The `latest` steps are not counted, so that the answer holds while the last turn grows.
        """
        bare = await self._length(self.without(self.last - 1, [*before, *latest], remarks=False))
        whole = await self._length(self.without(self.last - 1, latest, remarks=False))
        return whole - bare > (self._window.room - bare) // 2

    async def trim(self, turns: int, *runs: Sequence[Step]) -> Shortened | None:
        """Drop `turns`, and of the steps in `runs` as many as have to go. None if all would not be enough."""
        steps = [step for run in runs for step in run]

        def cut(count: int) -> Shortened:
            return self.without(turns, steps[:count])

        if await self._length(cut(0)) <= self._window.room:
            return cut(0)
        if (least := await self._length(cut(len(steps)))) > self._window.room:
            return cut(len(steps)) if await self._is_tolerable(least, runs[-1]) else None
        sizes = [[_step_size([self._messages[at] for at in step]) for step in run] for run in runs]
        return cut(await self._first_fit(sizes, cut, least, _STEPS_PER_MARK))

    async def _is_tolerable(self, length: int, older: Sequence[Step]) -> bool:
        """A large newest step must not cost an agent its task, which may take a quarter of what is left."""
        bare = await self._length(self.without(self.last, older, remarks=False))
        return length <= bare + (self._window.context - bare) // 4

    async def _first_fit(
        self,
        sizes: Sequence[Sequence[int]],
        cut: Callable[[int], Shortened],
        least: int = 0,
        strides: Sequence[int] = (1, 1),
    ) -> int:
        """The first mark from which the prompt fits, or else the end. `least` is what no cut can remove."""
        window, dropped = self._window, sum(map(len, sizes))
        for parts, stride in zip(_MARKS_PER_CONTEXT, strides, strict=True):
            kept = 0
            # From the newest mark backwards, so that the work depends on the context and not on the history.
            for mark in reversed(_marks(sizes, window.context * _BYTES_PER_TOKEN // parts, stride)):
                if (length := await self._length(cut(mark))) > window.room:
                    break
                dropped, kept = mark, length
            if dropped == 0 or kept - least >= (window.room - least) // 4:
                break
        return dropped

    async def _length(self, shortened: Shortened) -> int:
        key = tuple(map(id, shortened.messages))
        if key not in self._lengths:
            self._lengths[key] = await self._measure(shortened.messages)
        return self._lengths[key]


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    asks, previous = [], None
    for at, role in enumerate(message["role"] for message in messages):
        # Anthropic's clients send a user's text along with tool results; it belongs to the same turn.
        if role == "user" and previous not in ("user", "tool"):
            asks.append(at)
        if not (previous == "tool" and role in INSTRUCTIONS):  # Even if an instruction stands between them.
            previous = role
    return [0, *asks[1:]]


def _marks(runs: Iterable[Sequence[int]], spacing: int, stride: int) -> list[int]:
    """How many sizes lie before each mark. Each run begins with a mark, and is measured from there.

    From one mark to the next there are at least `stride` sizes, which add up to `spacing` or more.
    """
    marks, count = set(), 0
    for run in runs:
        marks.add(count)
        total, last = 0, count
        for size in run:
            count, total = count + 1, total + size
            if total >= spacing and count - last >= stride:
                marks.add(count)
                total, last = 0, count
    return sorted(marks)


def _size(messages: Iterable[Message]) -> int:
    return sum(
        _bytes(text_of(message) + str(message.get("tool_calls") or "")) + _BYTES_PER_MESSAGE
        for message in messages
        if message["role"] not in INSTRUCTIONS
    )


def _step_size(messages: Sequence[Message]) -> int:
    """Templates leave out the reasoning of earlier turns, but not that of the steps in this one."""
    return _size(messages) + sum(_bytes(str(message.get("reasoning") or "")) for message in messages)


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


async def _length(template: Template, window: Window, messages: Sequence[Message]) -> int:
    text = await template.render(messages)
    try:
        # What the template refuses is left whole, for vLLM to say why.
        return 0 if text is None else len(await template.encode(text))
    except ContextFull:
        return window.context + 1
