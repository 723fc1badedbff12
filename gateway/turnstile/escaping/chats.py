"""Marking all of a request's text that can reach the template."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

from pydantic import BaseModel

from turnstile.escaping.marks import MARK, Spellings
from turnstile.escaping.scope import EscapeScope
from turnstile.history.messages import Message, ending_of, with_ending, without_markup

_MEDIA = frozenset(
    {"image_url", "audio_url", "video_url", "input_audio", "uuid", "data"}
    | {"image_embeds", "audio_embeds", "video_embeds"}
)
"""The keys of a content part that hold media. vLLM loads these, and does not show them to the template."""


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    arguments: Mapping[str, Any]
    """The template's other variables, such as tools and documents."""

    def has_marks(self) -> bool:
        """Whether any string in the chat holds a mark, and so spells a whole control token.

        Seams do not count, because they only follow the start of a spelling.
        """
        values = [self.messages, self.arguments]
        return with_strings(values, lambda text: text.replace(MARK, "")) is not values


def marked(chat: Chat, scope: EscapeScope) -> list[Chat]:
    """One or two marked versions of `chat`, or an empty list if it has nothing to mark.

    The first version is the one to prefer. The second marks only the boundaries in the content of replies,
    and leaves other control tokens there as they are. It is for a template that searches replies for those
    tokens. The caller detects such a template by rendering both versions: without their marks, the two texts
    differ.
    """
    escaper = _Escaper(scope.anywhere)
    arguments = with_strings(chat.arguments, scope.anywhere.mark)
    strict = [escaper.message(message, scope.in_replies) for message in chat.messages]
    if arguments is chat.arguments and all(map(is_, strict, chat.messages)):
        return []
    if scope.in_replies is scope.of_turns:
        return [Chat(strict, arguments)]
    lenient = [
        escaper.message(message, scope.of_turns) if _is_reply(message) and edited is not message else edited
        for message, edited in zip(chat.messages, strict, strict=True)
    ]
    return [Chat(strict, arguments), *([Chat(lenient, arguments)] if lenient != strict else [])]


def with_strings(value: Any, edit: Callable[[str], str]) -> Any:
    """`value` with every string in it edited, keys too. It is the same object if no string changed."""
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, dict):
        return _rebuilt(value, {with_strings(k, edit): with_strings(v, edit) for k, v in value.items()})
    if isinstance(value, list | tuple):
        return _rebuilt(value, [with_strings(entry, edit) for entry in value])
    if isinstance(value, BaseModel):
        fields = value.model_dump()
        return value if (edited := with_strings(fields, edit)) is fields else edited
    return value


def _rebuilt(old: Any, new: Any) -> Any:
    """`old` if `new` holds the very same objects, and otherwise `new`."""
    same = len(old) == len(new) and all(map(is_, old, new))
    return old if same and (not isinstance(new, dict) or all(map(is_, old.values(), new.values()))) else new


def _is_reply(message: Message) -> bool:
    return message.get("role") == "assistant"


class _Escaper:
    """Marks the `spellings` in a message. Like `with_strings`, it returns the same object if none occurs."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings

    def message(self, message: Message, in_replies: Spellings) -> Message:
        if all(isinstance(value, str) and self._spellings.mark(value) is value for value in message.values()):
            return message  # Most messages have nothing to mark.
        if not _is_reply(message):
            return self._fields(message, self._spellings)
        # The history policy added the markup, and not the caller, so it is not escaped.
        own, markup = without_markup(message)
        if (edited := self._fields(own, in_replies)) is own:
            return message
        return with_ending(edited, ending_of(edited) + markup) if markup else edited

    def _fields(self, message: Message, in_content: Spellings) -> Message:
        def field(name: str, value: Any) -> Any:
            if name == "content" and isinstance(value, list):
                return _rebuilt(value, [_part(part, in_content) for part in value])
            if name == "tool_calls" and isinstance(value, list):
                return _rebuilt(value, [self._call(call) for call in value])
            return with_strings(value, (in_content if name == "content" else self._spellings).mark)

        edited: Message = _rebuilt(message, {name: field(name, value) for name, value in message.items()})
        return edited

    def _call(self, call: Any) -> Any:
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                rest = {**call, "function": {**function, "arguments": None}}
                edited, text = with_strings(rest, self._spellings.mark), self._arguments(arguments)
                if edited is rest and text is arguments:
                    return call
                return {**edited, "function": {**edited["function"], "arguments": text}}
        return with_strings(call, self._spellings.mark)

    def _arguments(self, text: str) -> str:
        """Mark a call's arguments. vLLM parses them as JSON, so an escape sequence can hide a spelling."""
        spelled = self._spellings.occur_in(text)
        if not (spelled or "\\" in text):
            return text
        try:
            parsed = json.loads(text)
        except ValueError:
            return self._spellings.mark(text)
        edited = with_strings(parsed, self._spellings.mark)
        return json.dumps(edited) if spelled or edited is not parsed else text


def _part(part: Any, spellings: Spellings) -> Any:
    if not isinstance(part, dict):
        return with_strings(part, spellings.mark)
    shown = {key: value for key, value in part.items() if key not in _MEDIA}
    edited = with_strings(shown, spellings.mark)
    return part if edited is shown else edited | {key: part[key] for key in _MEDIA & part.keys()}
