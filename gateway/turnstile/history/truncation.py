"""Dropping the oldest turns and steps of a conversation that no longer fits the context.

Whole turns are dropped first. That does not help an agent: its one turn can outgrow the context, and its task
would be dropped with that turn as soon as its user said "continue". So the last turn, and the one before it
if that is mostly steps, lose their oldest steps instead, and keep their questions and answers.

Dropping one turn or step at a time would change the start of every prompt, and with it lose the whole prefix
cache on every request. So a conversation is truncated only at *drop points* about a quarter of a context
apart. These are measured from its start, or from the start of the turn. So they stay put as it grows,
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
_DROP_POINTS_PER_CONTEXT = (4, 16)
"""How many drop points a context holds, on the first try and on the second.

The second try is made if the first keeps next to nothing, as happens with text that takes a token for each
byte.
"""
_STEPS_PER_DROP_POINT = (2, 1)
"""The fewest steps between two drop points, on each of those tries.

With a point after every large step, the prompt's start would move on every request and miss the prefix cache.
"""
_REMARKS_PER_CONTEXT = 8
"""The remarks that are kept from dropped steps may fill an eighth of the context."""

_Measure = Callable[[Sequence[Message]], Awaitable[int]]
"""Gives the length of the prompt for these messages. If it exceeds the context, any such length will do."""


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
    """How many whole turns were dropped."""
    steps: int = 0
    """How many steps were dropped from the remaining turns."""


async def shorten(messages: Sequence[Message], window: Window, measure: _Measure) -> Shortened:
    """Drop turns and steps until the messages fit.

    Instructions, the last question and its newest step stay even if they do not fit. The one exception is a
    newest step that overflows the context, once its user has spoken again.
    """
    truncator = _Truncator(messages, window, measure)
    turns = await truncator.whole_turns()
    if turns < truncator.last:
        return truncator.without(turns)
    before, latest = truncator.steps_of(turns - 1), truncator.steps_of(turns)
    older = latest if await truncator.is_superseded(latest) else latest[:-1]
    if (
        before
        and await truncator.is_long(before, latest)
        and (both := await truncator.drop_steps(turns - 1, before, older))
    ):
        return both
    return (older and await truncator.drop_steps(turns, older)) or truncator.without(
        turns, older, remarks=False
    )


async def fit(
    messages: Sequence[Message], window: Window, template: Template
) -> tuple[Sequence[Message], int]:
    """The messages that fit if only whole turns may be dropped, and how many were dropped."""
    truncator = _Truncator(messages, window, measure_with(template, window))
    shortened = truncator.without(await truncator.whole_turns())
    return shortened.messages, shortened.turns


def measure_with(template: Template, window: Window) -> _Measure:
    return partial(_length, template, window)


class _Truncator:
    """One transcript and the ways to truncate it. A turn runs from a user's message to the next."""

    def __init__(self, messages: Sequence[Message], window: Window, measure: _Measure) -> None:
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
        """The transcript without its first `turns` and without `steps`.

        With `remarks`, the newest remarks in those steps stay.
        """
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
        """How many turns must be dropped. If that is all but the last, the rest may still be too long."""
        sizes = [_size(self._messages[start:end]) for start, end in pairwise(self._starts)]
        return await self._first_fit([sizes], self.without)

    async def is_superseded(self, latest: Sequence[Step]) -> bool:
        """Whether the newest step may be dropped: it overflows the context, and the user has spoken since."""
        if not (latest and self._messages[-1]["role"] == "user" and text_of(self._messages[-1])):
            return False
        return (
            await self._length(self.without(self.last, latest[:-1], remarks=False)) >= self._window.context
            and await self._length(self.without(self.last, latest)) <= self._window.room
        )

    async def is_long(self, before: Sequence[Step], latest: Sequence[Step]) -> bool:
        """Whether the steps of the turn before the last take over half of the room that there is for steps.

        The `latest` steps, which are those of the last turn, are not counted. So the answer stays the same
        while that turn grows.
        """
        bare = await self._length(self.without(self.last - 1, [*before, *latest], remarks=False))
        whole = await self._length(self.without(self.last - 1, latest, remarks=False))
        return whole - bare > (self._window.room - bare) // 2

    async def drop_steps(self, turns: int, *runs: Sequence[Step]) -> Shortened | None:
        """Drop the first `turns`, and as many of the oldest steps in `runs` as necessary.

        Each run holds the steps of one turn. None if the prompt is too long even without all of them, unless
        `_is_tolerable` accepts it.
        """
        steps = [step for run in runs for step in run]

        def dropping(count: int) -> Shortened:
            return self.without(turns, steps[:count])

        if await self._length(dropping(0)) <= self._window.room:
            return dropping(0)
        if (least := await self._length(dropping(len(steps)))) > self._window.room:
            return dropping(len(steps)) if await self._is_tolerable(least, runs[-1]) else None
        sizes = [[_step_size([self._messages[at] for at in step]) for step in run] for run in runs]
        return dropping(await self._first_fit(sizes, dropping, least, _STEPS_PER_DROP_POINT))

    async def _is_tolerable(self, length: int, older: Sequence[Step]) -> bool:
        """Whether to accept a prompt of this `length`, though it leaves the reply less room than it should.

        Otherwise a large newest step would make us drop the agent's task. The prompt is accepted if the task
        takes at most a quarter of the context that is left by the messages that can never be dropped.
        """
        bare = await self._length(self.without(self.last, older, remarks=False))
        return length <= bare + (self._window.context - bare) // 4

    async def _first_fit(
        self,
        sizes: Sequence[Sequence[int]],
        dropping: Callable[[int], Shortened],
        least: int = 0,
        strides: Sequence[int] = (1, 1),
    ) -> int:
        """How many turns or steps to drop: up to the first drop point where the prompt fits, or else all.

        `dropping` gives the transcript without that many. `least` is its length without all of them.
        """
        window, dropped = self._window, sum(map(len, sizes))
        for parts, stride in zip(_DROP_POINTS_PER_CONTEXT, strides, strict=True):
            kept = 0
            # Start at the newest point, so that the work depends on the size of the context and not on the
            # length of the history.
            for point in reversed(_drop_points(sizes, window.context * _BYTES_PER_TOKEN // parts, stride)):
                if (length := await self._length(dropping(point))) > window.room:
                    break
                dropped, kept = point, length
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
        # That holds even if an instruction stands between the results and the text.
        if not (previous == "tool" and role in INSTRUCTIONS):
            previous = role
    return [0, *asks[1:]]


def _drop_points(runs: Iterable[Sequence[int]], spacing: int, stride: int) -> list[int]:
    """The position of each drop point, as the number of turns or steps before it.

    Each run holds the sizes of consecutive turns or steps. It begins with a drop point, and is measured from
    there. Between two points of a run lie at least `stride` sizes, which add up to `spacing` or more.
    """
    points, count = set(), 0
    for run in runs:
        points.add(count)
        total, last = 0, count
        for size in run:
            count, total = count + 1, total + size
            if total >= spacing and count - last >= stride:
                points.add(count)
                total, last = 0, count
    return sorted(points)


def _size(messages: Iterable[Message]) -> int:
    return sum(
        _bytes(text_of(message) + str(message.get("tool_calls") or "")) + _BYTES_PER_MESSAGE
        for message in messages
        if message["role"] not in INSTRUCTIONS
    )


def _step_size(messages: Sequence[Message]) -> int:
    """A step's size includes its reasoning, because templates leave out only that of earlier turns."""
    return _size(messages) + sum(_bytes(str(message.get("reasoning") or "")) for message in messages)


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


async def _length(template: Template, window: Window, messages: Sequence[Message]) -> int:
    text = await template.render(messages)
    try:
        # If the template refuses the messages, drop nothing, and let vLLM report the error.
        return 0 if text is None else len(await template.encode(text))
    except ContextFull:
        return window.context + 1
