"""How a template lays out the end of a reply, found by rendering short conversations.

What follows a reply is

    a terminator, then the next turn's opener    ChatML    <|im_end|>\\n<|im_start|>user\\n
    only the opener                              GLM       <|user|>\\n
    plain text                                   Alpaca    \\n\\n### Instruction:\\n

The model ends its turn with the terminator if there is one, and otherwise by opening the next turn. But we do
not stop at a marker that can also stand inside a reply, because that would end such replies too early.

Two more terms are used below. The *header* is the text between a question and its reply. The *opening* is the
text before the first question.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from turnstile.history.markers import find_markers, markers_in, read_interior
from turnstile.history.scenes import (
    ASK,
    ASK_2,
    ASK_3,
    CALL_2,
    REPLY,
    REPLY_2,
    Rendering,
    Stage,
    chat,
    shared_start,
)
from turnstile.history.template import Probe
from turnstile.vocabulary import Vocabulary

__all__ = ["Layout", "chat", "read_layout"]  # The first release defined `chat` here.


@dataclass(frozen=True, slots=True)
class Layout:
    stops: tuple[str, ...] = ()
    """What the model emits to end a reply."""
    closer: str = ""
    """What the template writes after a reply, before the next turn opens."""
    terminator: str = ""
    """The last marker in the closer, if it has one."""
    markers: tuple[str, ...] = ()
    """Every marker in the closer."""
    false_stops: tuple[str, ...] = ()
    """The markers that would be stops, but that can also stand inside a reply."""
    trailer: str = ""
    """What follows the closer of a last reply, such as a generation prompt that was not asked for."""
    prompt: str = ""
    """What follows a last question."""


async def read_layout(probe: Probe, vocabulary: Vocabulary, eos: Collection[str]) -> Layout | None:
    """None if the template cannot render a plain conversation with its replies."""
    stage = await Stage.of(probe)
    plain = await stage.plain()
    if plain.words != [ASK, REPLY, ASK_2, REPLY_2, ASK_3]:
        return None
    reader = _Reader(vocabulary, eos, plain)
    last = (await stage.finished(*chat(ASK, REPLY))).after(REPLY)
    # Only what follows every reply counts: some templates number their rounds.
    layout = reader.read(shared_start(plain.after(REPLY), plain.after(REPLY_2)), last)
    if last.startswith(layout.closer):
        layout = replace(layout, trailer=last.removeprefix(layout.closer))

    interior, stops = await read_interior(stage), layout.stops
    if (stop := await _tool_call_stop(stage, reader, layout)) and not interior.holds(stop):
        stops = (*stops, stop)
    false = [stop for stop in stops if interior.holds(stop)]
    if layout.terminator in stops and not interior.before_thought and reader.may_hide_messages(layout):
        false.append(layout.terminator)
    kept = tuple(stop for stop in dict.fromkeys(stops) if not any(other in stop for other in false))
    return replace(layout, stops=kept, false_stops=tuple(dict.fromkeys(false)), prompt=plain.after(ASK_3))


class _Reader:
    """Works out a `Layout` from the text that a template writes around the messages of a plain chat."""

    def __init__(self, vocabulary: Vocabulary, eos: Collection[str], plain: Rendering) -> None:
        self.vocabulary = vocabulary
        self.eos = eos
        self.header = plain.after(ASK)
        """What stands between a question and its reply."""
        self._opening = plain.before(ASK)
        self._prompt = plain.after(ASK_3)
        self._between_turns = plain.after(REPLY)

    def markers(self, text: str) -> list[str]:
        return markers_in(text, self.vocabulary)

    def read(self, after: str, last: str) -> Layout:
        """The layout that two texts imply.

        `after` is what the template writes between a reply and the next question. `last` is what it writes
        after a reply that ends the conversation.
        """
        found = find_markers(after, self.vocabulary)
        if closing := self._closing(after, found, last):
            real = [marker for marker in closing if self.vocabulary.id_of(marker[0]) is not None]
            return self._terminated(after, (real or closing)[-1])
        if not found or _has_word(after[: found[0].start()]):
            return _plain(after, last)

        # If only the last reply is followed by some marker, the model was trained to end with that marker.
        first = found[0]
        final = tuple(marker for marker in self.markers(last)[:1] if marker not in self.header)
        opens = self._opens_turns(first[0]) or self._precedes_role(after, first)
        if opens and not self._is_bos_and_eos(first[0], after[first.end() :]):
            return Layout((*self._spellings(after, first), *final), closer=after[: first.start()])
        layout = self._terminated(after, first)
        return replace(layout, stops=final or layout.stops)

    def _closing(self, after: str, found: list[re.Match[str]], last: str) -> list[re.Match[str]]:
        """The markers of the closer: those that follow both an earlier reply and the last one.

        Some templates append the generation prompt even when it is not asked for. That prompt can begin as a
        question's opener does, up to the name of the role. So `after` and `last` may also share markers that
        belong to the next turn, and those are left out.
        """
        squeezed = "".join(last.split())
        shared = [marker for marker in found if squeezed.startswith("".join(after[: marker.end()].split()))]
        while len(shared) > 1 and self._is_past_the_closer(after, shared[-2][0], shared[-1], last):
            shared.pop()
        if len(shared) == 1 and self._opens_turns(only := shared[0][0]):
            # Some templates open the next question as soon as a reply is over.
            is_all = only not in self.header and not after[shared[0].end() :].strip()
            if is_all or self._begins_a_header(only, last):
                return []
        return shared

    def _is_past_the_closer(self, after: str, previous: str, marker: re.Match[str], last: str) -> bool:
        """Whether `marker`, which follows the marker `previous`, already belongs to the next turn."""
        if self._opens_turns(marker[0]) or self._precedes_role(after, marker):
            return True
        # If `previous` closes questions too but is missing from the opening, then the opening holds no
        # closer. So a `marker` that stands in the opening is not part of one.
        unclosed = previous in self.header and previous not in self._opening
        return unclosed and marker[0] in self._opening and self._begins_a_header(marker[0], last)

    def _begins_a_header(self, marker: str, last: str) -> bool:
        """Whether the text after `marker` in `last` is part of the opener of a reply or of a question."""
        rest = last.partition(marker)[2].strip()
        return bool(rest) and (rest in self._prompt or rest in self._between_turns)

    def _opens_turns(self, marker: str) -> bool:
        """Whether `marker` stands in the opening as an opener, and not as the terminator of a message."""
        before, found, _ = self._opening.partition(marker)
        # If the template adds a default system message, its terminator is in the opening too. Unlike an
        # opener, that terminator comes after some plain text.
        leads = "".join(before.split()) == "".join("".join(self.markers(before)).split())
        return bool(found) and (leads or marker not in self.header)

    def _precedes_role(self, after: str, marker: re.Match[str]) -> bool:
        """Whether `marker` stands before both questions and replies, and a word directly follows it here."""
        return after[marker.end() :][:1].isalpha() and marker[0] in self._opening and marker[0] in self.header

    def _is_bos_and_eos(self, marker: str, rest: str) -> bool:
        """Whether `marker` is an EOS that is in the opening only because it is also the BOS.

        It is not enough that a config names it as an EOS, because configs name openers such as `<|user|>`
        too. So `rest`, the text that follows it, must have a word that can open the question.
        """
        return marker in self.eos and marker not in self.header and _has_word(rest)

    def _terminated(self, after: str, terminator: re.Match[str]) -> Layout:
        closer = _through(after, terminator.end())
        markers = [marker for marker in self.markers(closer) if self.vocabulary.id_of(marker) is not None]
        return Layout(self._spellings(after, terminator), closer, terminator[0], (*markers, terminator[0]))

    def _spellings(self, after: str, marker: re.Match[str]) -> tuple[str, ...]:
        """The stops that catch this marker."""
        if self.vocabulary.id_of(marker[0]) is not None:
            return (marker[0],)
        # The vocabulary lacks this marker, so the model spells it out. The model also writes whatever the
        # template puts before the marker, so that longer text is a stop too.
        return after[: marker.end()], marker[0]

    def may_hide_messages(self, layout: Layout) -> bool:
        """Whether a reply may be several messages, of which the template shows only the last.

        The generation prompt gives two signs of this. It may break off inside the header, which lets the
        model choose a channel. Or it may have a different word than the header of a stored reply has, which
        chooses another channel for the model.
        """
        opener = self.markers(self._between_turns.removeprefix(layout.closer))
        breaks_off = len(opener) > 1 and opener[0] in self._prompt and opener[-1] not in self._prompt
        if breaks_off and opener[-1] in self.header:
            return True
        asked, stored = (self._words(text) for text in (self._prompt, self.header))
        return len(asked) == len(stored) and asked != stored

    def _words(self, text: str) -> list[str]:
        for marker in self.markers(text):
            text = text.replace(marker, " ")
        return re.findall(r"[^\W\d]+", text.lower())


def _has_word(text: str) -> bool:
    return any(map(str.isalnum, text))


def _plain(after: str, last: str) -> Layout:
    """The layout of a template that follows a reply with plain text, and not with a marker.

    Punctuation alone is never a stop, because any reply may contain it.
    """
    terminated = _has_word(last) and after.startswith(last.rstrip())
    stop = (last if terminated else after).rstrip()
    words = stop.lstrip()
    if not _has_word(words):
        return Layout(closer=after)
    space = stop.removesuffix(words)
    # Models do not always write as many blank lines as the template does, so one newline before the words is
    # enough. The words alone are not, because they could stand in the middle of a sentence.
    stops = (stop, "\n" + words) if "\n" in space else (stop,)
    return Layout(stops, _through(after, len(stop)), words, (stop,)) if terminated else Layout(stops, space)


def _through(text: str, end: int) -> str:
    """`text` up to `end`, and the white space that follows."""
    return text.removesuffix(text[end:].lstrip())


async def _tool_call_stop(stage: Stage, reader: _Reader, layout: Layout) -> str | None:
    """The special token that ends a reply of tool calls, where that is not the usual one."""
    if (turn := await stage.tool_turn()) is None:
        return None
    finished = await stage.finished(*chat(ASK), turn.reply, tools=True)
    following = reader.markers((await stage.ongoing(*turn.messages, tools=True)).after(CALL_2))
    if CALL_2 not in finished or any(marker in layout.stops or marker in reader.eos for marker in following):
        return None
    closing = reader.markers(finished.after(CALL_2).removesuffix(layout.trailer))
    own = [marker for marker in closing if marker in layout.closer or marker not in reader.header]
    candidates = own[-1:] if layout.terminator else following[len(closing) :][:1]
    special = reader.vocabulary.special.values()
    return next((marker for marker in candidates if marker in special and marker not in layout.stops), None)
