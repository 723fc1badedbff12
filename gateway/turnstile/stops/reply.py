"""One reply, token by token, until something ends it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple, Protocol

from turnstile.stops.endings import Cause, Ending
from turnstile.stops.loops import LoopGuard
from turnstile.stops.matcher import Match, Matcher, Plan

_LONGEST_WAIT = 8
"""The most tokens that we wait for a character to be completed, before a looping thought is closed."""


class Reasoning(Protocol):
    def answer_in(self, token: int, text: str) -> int | None:
        """Take the next token, and return the offset in `text` at which the answer begins.

        None if the token is no part of the answer.
        """


@dataclass(frozen=True, slots=True)
class Prefix:
    """A beginning of a reply: so many whole tokens, and then part of the next one's text."""

    tokens: int
    rest: str = ""


class Span(NamedTuple):
    """A part of a reply: one added token, or the ordinary text between two."""

    text: str
    """The text as it was decoded, which lacks the spelling of a hidden special token."""
    token: str = ""
    """The spelling of the added token. Empty for ordinary text."""

    @property
    def raw(self) -> str:
        """The text, with the added token spelled out even if decoding hid it."""
        return self.text.removesuffix(self.token) + self.token


class Reply:
    """Follows the tokens of one reply, and decides where it ends.

    `decode` turns the next token into the text that it adds, and is called once for each token. `guard`
    watches for a loop. `next_guard` is given only if a looping thought may be closed, and takes the place of
    `guard` after `close_thought`.
    """

    def __init__(
        self,
        plan: Plan,
        decode: Callable[[int], str],
        *,
        min_tokens: int = 0,
        shows_special: bool = False,
        reasoning: Reasoning | None = None,
        guard: LoopGuard | None = None,
        cut_loops: bool = True,
        next_guard: LoopGuard | None = None,
    ) -> None:
        self.tokens: list[int] = []
        self.ending: Ending | None = None
        self.looped = False
        self.plan = plan
        self.min_tokens = min_tokens
        self._decode = decode
        self._shows_special = shows_special
        self._reasoning = reasoning
        self._guard = guard
        self._cut_loops = cut_loops
        self._next_guard = next_guard
        self._waited = 0
        self._stop_ids = frozenset(plan.stops.ids)
        self._matcher = Matcher(plan)
        self._texts: list[str] = []
        self._match: Match | None = None
        self.release = self._matcher.release

    def advance(self, tokens: Sequence[int], *, engine_stopped: bool = False) -> int:
        """Take one step's tokens, and return how many of them belong to the reply.

        `engine_stopped` says that the engine ended the reply because the last of them is a stop token.
        """
        for count, token in enumerate(tokens, 1):
            self._take(token, engine_stopped and count == len(tokens))
            if self.ending:
                return count
        return len(tokens)

    def close_thought(self, marker: Sequence[int]) -> int:
        """Go on after a loop as if the model had written `marker`, which closes its reasoning.

        Returns how many of the marker's tokens belong to the reply.
        """
        self.ending = self._guard = None
        # The caller's stop ids do not fire during reasoning, except for one that is itself the whole marker.
        is_stop = len(marker) == 1 and marker[0] in self._stop_ids
        taken = self.advance(marker, engine_stopped=is_stop)
        self._guard, self._next_guard, self._waited = self._next_guard, None, 0
        return taken

    def _take(self, token: int, engine_stopped: bool) -> None:
        self.tokens.append(token)
        text = self._decode(token)
        armed = len(self.tokens) > self.min_tokens
        answer = self._reasoning.answer_in(token, text) if self._reasoning else 0
        if token in self._stop_ids and (engine_stopped or (armed and answer is not None)):
            self._end_on(token, text, Ending(Cause.STOP, token))
        elif engine_stopped or (armed and token in self.plan.end.ids):
            self._end_on(token, text, Ending(Cause.END_OF_TURN))
        elif self._read(token, text, answer, armed):
            return
        elif self._guard and (self._waited or (self._guard.feed(token, text) and armed)):
            self._loop_at(token, text)

    def _loop_at(self, token: int, text: str) -> None:
        is_partial = not text and token not in self.plan.vocabulary.special
        if self._next_guard and is_partial and self._waited < _LONGEST_WAIT:
            self._waited += 1  # Closing the thought here would put its marker in the middle of a character.
            return
        self.looped, self._guard = True, None
        if self._cut_loops:
            self.ending = Ending(Cause.LOOP)

    def _read(self, token: int, text: str, answer: int | None, armed: bool) -> bool:
        """Feed one token to the matcher. True if that ended the reply."""
        self._texts.append(text)
        feed, reasoning = self._matcher.feed, answer is None
        if spelling := self.plan.vocabulary.special.get(token):
            # Decoding may put a space, or the remains of a broken character, before the token.
            before = text.removesuffix(spelling)
            match = feed(before, reasoning=reasoning, armed=armed) or feed(
                spelling, special=True, hidden=before == text, reasoning=reasoning, armed=armed
            )
        elif answer:
            match = feed(text[:answer], reasoning=True, armed=armed) or feed(text[answer:], armed=armed)
        else:
            match = feed(text, reasoning=reasoning, armed=armed)
        return self._end_with(match)

    def _end_on(self, token: int, text: str, ending: Ending) -> None:
        """End on a stop token. If the token also completes a stop string, the string takes precedence."""
        self._texts.append(text)
        spelling = self.plan.vocabulary.added.get(token)
        shown = self.plan.stops.include and (ending.cause is Cause.STOP or self._shows_special)
        match = None
        if shown and text:
            match = self._matcher.feed(text, special=spelling is not None)
        elif spelling:
            match = self._matcher.feed(spelling, special=True, hidden=True)
        if not self._end_with(match):
            self.ending = ending

    def _end_with(self, match: Match | None) -> bool:
        if match:
            self._match, self.ending = match, match.ending
        return match is not None

    @property
    def text(self) -> str:
        """All that has been decoded."""
        return "".join(self._texts)

    @property
    def hidden_stop(self) -> str:
        """The caller's stop that ended the reply, if the client was not shown it."""
        if self.ending is None or self.ending.cause is not Cause.STOP or self.plan.stops.include:
            return ""
        if self._match:
            return self._match.text
        return self.plan.vocabulary.added.get(self.tokens[-1], self._texts[-1])

    @property
    def spelled_stop(self) -> bool:
        """Whether the model wrote the stop that ended the reply in ordinary tokens alone."""
        tokens = self.tokens[self.before_stop().tokens :]
        return not any(token in self.plan.vocabulary.added for token in tokens)

    def before_stop(self) -> Prefix:
        """The reply without whatever ended it."""
        if self._match is None:
            stopped = self.ending is not None and self.ending.cause in (Cause.STOP, Cause.END_OF_TURN)
            return self._complete(len(self.tokens) - stopped)
        prefix = self._prefix(self._match.start)
        if prefix.rest:
            return self._complete(prefix.tokens, prefix.rest)
        # The stop may begin with hidden special tokens. They take up no text, so the match's offset does not
        # show that, and we look for them among the tokens before it.
        count, hidden = prefix.tokens, ""
        for index in reversed(range(prefix.tokens)):
            if self._texts[index] or len(hidden) > len(self._match.text):
                break
            hidden = self.plan.vocabulary.special.get(self.tokens[index], "") + hidden
            if self._match.text.startswith(hidden):
                count = index
        return self._complete(count)

    def through_stop(self) -> Prefix:
        """The reply up to the last character of the caller's stop."""
        if self._match is None or self._match.end == self._matcher.length:
            return Prefix(len(self.tokens))
        prefix = self._prefix(self._match.end)
        return self._complete(prefix.tokens, prefix.rest)

    def written(self, prefix: Prefix) -> list[Span]:
        """This `prefix` of the reply as the model wrote it, before any parser took it apart."""
        added, spans = self.plan.vocabulary.added, list[Span]()
        steps = zip(map(added.get, self.tokens[: prefix.tokens]), self._texts, strict=False)
        for token, run in groupby([*steps, (None, prefix.rest)], itemgetter(0)):
            texts = [text for _, text in run]
            spans += [Span(text, token) for text in texts] if token else [Span("".join(texts))]
        return spans

    def _prefix(self, length: int) -> Prefix:
        ends = list(accumulate(map(len, self._texts), initial=0))
        count = bisect_right(ends, length) - 1
        return Prefix(count, self._texts[count][: length - ends[count]] if length > ends[count] else "")

    def _complete(self, count: int, rest: str = "") -> Prefix:
        """The first `count` tokens and `rest`, without any final tokens that hold only part of a character.

        Such a token has no text of its own. The whole character is in the text of the token that completes
        it.
        """
        special = self.plan.vocabulary.special
        while count and not self._texts[count - 1] and self.tokens[count - 1] not in special:
            count -= 1
        return Prefix(count, rest)
