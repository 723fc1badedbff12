"""How a template lays out the end of a reply, found by rendering short conversations.

What follows a reply is

    a terminator, then the next turn's opener    ChatML    <|im_end|>\\n<|im_start|>user\\n
    only the opener                              GLM       <|user|>\\n
    plain text                                   Alpaca    \\n\\n### Instruction:\\n

The model stops with the terminator where there is one, and otherwise by opening the next turn.
But a marker that can also stand inside a reply is no stop, because it would cut such replies short.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from turnstile.history.markers import Interior, find_markers, markers_in, read_interior
from turnstile.history.scenes import ASK, ASK_2, ASK_3, CALL_2, REPLY, REPLY_2, Stage, chat, shared_start
from turnstile.history.template import Probe
from turnstile.vocabulary import Vocabulary

__all__ = ["Layout", "chat", "read_layout"]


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
    """What would be among the stops, if it did not also stand inside replies."""


async def read_layout(probe: Probe, vocabulary: Vocabulary, eos: Collection[str]) -> Layout | None:
    """None if the template cannot render a plain conversation with its replies."""
    stage = await Stage.of(probe)
    plain = await stage.plain()
    if plain.words != [ASK, REPLY, ASK_2, REPLY_2, ASK_3]:
        return None
    reader = _Reader(vocabulary, eos, plain.before(ASK), plain.after(ASK))
    last = (await stage.finished(*chat(ASK, REPLY))).after(REPLY)
    # Only what follows every reply counts: some templates number their rounds.
    layout = reader.read(shared_start(plain.after(REPLY), plain.after(REPLY_2)), last)

    interior, stops = await read_interior(stage), layout.stops
    if (stop := await _tool_call_stop(stage, reader, layout, last)) and not interior.holds(stop):
        stops = (*stops, stop)
    false = [stop for stop in stops if interior.holds(stop)]
    if layout.terminator in stops and await _may_hide_messages(stage, reader, layout, interior):
        false.append(layout.terminator)
    kept = tuple(stop for stop in stops if not any(other in stop for other in false))
    return replace(layout, stops=kept, false_stops=tuple(dict.fromkeys(false)))


class _Reader:
    def __init__(self, vocabulary: Vocabulary, eos: Collection[str], opening: str, header: str) -> None:
        """`opening` precedes the first question, and `header` stands between it and its reply."""
        self.vocabulary = vocabulary
        self.eos = eos
        self._opening = opening
        self._header = header

    def markers(self, text: str) -> list[str]:
        return markers_in(text, self.vocabulary)

    def read(self, after: str, last: str) -> Layout:
        """`after` follows a reply that a question follows; `last` follows one that ends the conversation."""
        found = find_markers(after, self.vocabulary)
        if closing := self._closing(after, found, last):
            real = [marker for marker in closing if self.vocabulary.id_of(marker[0]) is not None]
            return self._terminated(after, (real or closing)[-1])
        if not found or after[: found[0].start()].strip():
            return _plain(after, last)

        # A marker that only a last reply gets is the one that the model was trained to end with.
        first = found[0]
        final = tuple(marker for marker in self.markers(last)[:1] if marker not in self._header)
        if self._opens_turns(first[0]) and not self._is_bos_and_eos(first[0], after[first.end() :]):
            return Layout((*self._spellings(after, first), *final), closer=after[: first.start()])
        layout = self._terminated(after, first)
        return replace(layout, stops=final or layout.stops)

    def _closing(self, after: str, found: list[re.Match[str]], last: str) -> list[re.Match[str]]:
        """The markers that follow a reply wherever it stands, without those of the next turn.

        Some templates append the generation prompt even when it is not asked for. It parts from a
        question's opener at the name of the role, at the latest.
        """
        squeezed = "".join(last.split())
        shared = [marker for marker in found if squeezed.startswith("".join(after[: marker.end()].split()))]
        while len(shared) > 1 and (
            self._opens_turns(shared[-1][0]) or self._precedes_role(after, shared[-1])
        ):
            shared.pop()
        if len(shared) == 1 and self._opens_turns(only := shared[0][0]):
            followed = bool(last.partition(only)[2].strip())
            if only not in self.eos or (followed and self._precedes_role(after, shared[0])):
                return []
        return shared

    def _opens_turns(self, marker: str) -> bool:
        before, found, _ = self._opening.partition(marker)
        # After a default system message a terminator stands in the opening too, but behind some text.
        leads = "".join(before.split()) == "".join("".join(self.markers(before)).split())
        return bool(found) and (leads or marker not in self._header)

    def _precedes_role(self, after: str, marker: re.Match[str]) -> bool:
        """Whether a word follows `marker` at once, and it stands before questions and replies alike."""
        return (
            after[marker.end() :][:1].isalpha() and marker[0] in self._opening and marker[0] in self._header
        )

    def _is_bos_and_eos(self, marker: str, rest: str) -> bool:
        """Whether `marker` leads the prompt only as its BOS, while `rest` is what opens a question.

        Being named as an EOS is not enough, because configs name openers such as `<|user|>` too.
        """
        return marker in self.eos and marker not in self._header and any(map(str.isalnum, rest))

    def _terminated(self, after: str, terminator: re.Match[str]) -> Layout:
        closer = _through(after, terminator.end())
        markers = [marker for marker in self.markers(closer) if self.vocabulary.id_of(marker) is not None]
        return Layout(self._spellings(after, terminator), closer, terminator[0], (*markers, terminator[0]))

    def _spellings(self, after: str, marker: re.Match[str]) -> tuple[str, ...]:
        if self.vocabulary.id_of(marker[0]) is not None:
            return (marker[0],)
        # The model spells this marker out, and with it whatever the template puts before it.
        return after[: marker.end()], marker[0]


def _plain(after: str, last: str) -> Layout:
    terminated = bool(last.strip()) and after.startswith(last.rstrip())
    stop = (last if terminated else after).rstrip()
    words = stop.lstrip()
    if not words:
        return Layout(closer=after)
    space = stop.removesuffix(words)
    # Models are loose about blank lines, but the words alone could stand in the middle of a sentence.
    stops = (stop, "\n" + words) if "\n" in space else (stop,)
    return Layout(stops, _through(after, len(stop)), words, (stop,)) if terminated else Layout(stops, space)


def _through(text: str, end: int) -> str:
    """`text` up to `end`, and the white space that follows."""
    return text.removesuffix(text[end:].lstrip())


async def _tool_call_stop(stage: Stage, reader: _Reader, layout: Layout, last: str) -> str | None:
    """The special token that ends a reply of tool calls, where that is not the usual one."""
    if (turn := await stage.tool_turn()) is None:
        return None
    finished = await stage.finished(*chat(ASK), turn.reply, tools=True)
    following = reader.markers((await stage.ongoing(*turn.messages, tools=True)).after(CALL_2))
    if CALL_2 not in finished or any(marker in layout.stops or marker in reader.eos for marker in following):
        return None
    # Whatever trails a plain reply's closer, such as a generation prompt, is no part of the call.
    trailer = last.removeprefix(layout.closer) if last.startswith(layout.closer) else ""
    closing = reader.markers(finished.after(CALL_2).removesuffix(trailer))
    candidates = closing[-1:] if layout.terminator else following[len(closing) :][:1]
    special = reader.vocabulary.special.values()
    return next((marker for marker in candidates if marker in special and marker not in layout.stops), None)


async def _may_hide_messages(stage: Stage, reader: _Reader, layout: Layout, interior: Interior) -> bool:
    """Whether a reply may be several messages, of which the template shows only the last.

    A generation prompt that breaks off inside the header lets the model choose a channel. If the
    template never renders reasoning, we cannot see what closes a message on any other channel.
    """
    plain = await stage.plain()
    opener, prompt = reader.markers(plain.after(REPLY).removeprefix(layout.closer)), plain.after(ASK_3)
    unfinished = len(opener) > 1 and opener[0] in prompt and opener[-1] not in prompt
    return unfinished and opener[-1] in plain.after(ASK) and not interior.before_thought
