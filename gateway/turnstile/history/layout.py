"""How a template lays out the end of a reply, found by rendering short conversations.

A *marker* is a control token, or text that is plainly meant as one. What follows a reply is

    a terminator, then the next turn's opener    ChatML    <|im_end|>\\n<|im_start|>user\\n
    only the opener                              GLM       <|user|>\\n
    plain text                                   Alpaca    \\n\\n### Instruction:\\n

The model stops with the terminator where there is one, and otherwise by opening the next turn.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from turnstile.history.messages import Message
from turnstile.history.template import Probe
from turnstile.vocabulary import Vocabulary

_MARKER_SHAPES = (r"<+[^<>\s]+>+", r"\[+/?[A-Z_]+\]+")

_ASK, _REPLY, _ASK_2, _REPLY_2, _ASK_3 = "Qzask", "Qzreply", "Qzagain", "Qzanswer", "Qzthird"
_CALL, _CALL_2, _RESULT = "Qzfirstcall", "Qzlastcall", "Qzresult"

_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "description": "Looks a word up.",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "The word."}},
                "required": ["word"],
            },
        },
    }
]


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


def chat(*texts: str) -> list[Message]:
    """A conversation in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


async def read_layout(probe: Probe, vocabulary: Vocabulary, eos: Collection[str]) -> Layout | None:
    """None if the template cannot render a plain conversation with its replies."""
    ongoing = await probe(chat(_ASK, _REPLY, _ASK_2, _REPLY_2, _ASK_3), prompt=True) or ""
    finished = await probe(chat(_ASK, _REPLY), prompt=False) or ""
    words = re.split("|".join((_ASK, _REPLY, _ASK_2, _REPLY_2, _ASK_3)), ongoing)
    if len(words) != 6:
        return None
    opening, header, after, _, after_2, _ = words
    reader = _Reader(vocabulary, eos, opening, header)
    # Only what follows every reply counts: some templates number their rounds.
    layout = reader.read(_shared_start(after, after_2), finished.partition(_REPLY)[2])
    stop = await _tool_call_stop(probe, reader, layout)
    return replace(layout, stops=(*layout.stops, stop)) if stop else layout


class _Reader:
    def __init__(self, vocabulary: Vocabulary, eos: Collection[str], opening: str, header: str) -> None:
        """`opening` precedes the first question, and `header` stands between it and its reply."""
        self.vocabulary = vocabulary
        self.eos = eos
        self._opening = opening
        self._header = header

    def markers(self, text: str) -> list[str]:
        return [found[0] for found in self._find(text)]

    def _find(self, text: str) -> list[re.Match[str]]:
        added = self.vocabulary.added.values()
        tokens = [
            token for token in added if token in text and token.strip().strip("▁") and not token.isalnum()
        ]
        tokens.sort(key=len, reverse=True)
        return list(re.finditer("|".join([*map(re.escape, tokens), *_MARKER_SHAPES]), text))

    def _opens_turns(self, marker: str) -> bool:
        if marker in self.eos:
            return False
        before, found, _ = self._opening.partition(marker)
        # After a default system message a terminator stands in the opening too, but behind some text.
        leads = "".join(before.split()) == "".join(self.markers(before))
        return bool(found) and (leads or marker not in self._header)

    def read(self, after: str, last: str) -> Layout:
        """`after` follows a reply that a question follows; `last` follows one that ends the conversation."""
        found, at_end = self._find(after), self.markers(last)
        pairs = zip(found, at_end, strict=False)
        shared = [marker for marker, _ in takewhile(lambda pair: pair[0][0] == pair[1], pairs)]
        while shared and self._opens_turns(shared[-1][0]):
            shared.pop()
        if shared:
            real = [marker for marker in shared if self.vocabulary.id_of(marker[0]) is not None]
            return self._terminated(after, (real or shared)[-1])
        if not found or after[: found[0].start()].strip():
            return _plain(after, last)

        # A marker that only a last reply gets is the one that the model was trained to end with.
        final = tuple(marker for marker in at_end[:1] if marker not in self._header)
        if self._opens_turns(found[0][0]):
            return Layout((*self._spellings(after, found[0]), *final), closer=after[: found[0].start()])
        layout = self._terminated(after, found[0])
        return replace(layout, stops=final or layout.stops)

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


def _shared_start(one: str, other: str) -> str:
    return "".join(
        char for char, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    )


def _through(text: str, end: int) -> str:
    """`text` up to `end`, and the white space that follows."""
    return text.removesuffix(text[end:].lstrip())


async def _tool_call_stop(probe: Probe, reader: _Reader, layout: Layout) -> str | None:
    """The special token that ends a reply of tool calls, where that is not the usual one."""
    for words in ((_CALL, _CALL_2), (_CALL_2,)):  # Some templates allow only one call a reply.
        calling, results = _tool_turn(words)
        finished = await probe(calling, prompt=False, tools=_TOOLS) or ""
        ongoing = await probe([*calling, *results], prompt=True, tools=_TOOLS) or ""
        if _CALL_2 in finished and _RESULT in ongoing.partition(_CALL_2)[2]:
            break
    else:
        return None
    calls, _, last = finished.partition(_CALL_2)
    closing = reader.markers(last)
    following = reader.markers(ongoing.partition(_CALL_2)[2].partition(_RESULT)[0])
    if any(marker in layout.stops or marker in reader.eos for marker in following):
        return None
    candidates = closing[-1:] if layout.terminator else following[len(closing) :][:1]
    between_calls = calls.partition(_CALL)[2]
    special = reader.vocabulary.special.values()
    return next((marker for marker in candidates if marker in special and marker not in between_calls), None)


def _tool_turn(words: Sequence[str]) -> tuple[list[Message], list[Message]]:
    ids = [f"call0000{index}" for index in range(len(words))]  # Mistral insists on nine characters.
    calls = [
        {"id": id_, "type": "function", "function": {"name": "look", "arguments": json.dumps({"word": word})}}
        for id_, word in zip(ids, words, strict=True)
    ]
    results: list[Message] = [
        {"role": "tool", "tool_call_id": id_, "name": "look", "content": _RESULT} for id_ in ids
    ]
    return [*chat(_ASK), {"role": "assistant", "content": "", "tool_calls": calls}], results
