"""Continuing a stored reply that was cut.

A template cannot render half a thought or half a tool call, so a cut reply is stored with its text as the
model wrote it. To continue it, that text is appended to the same prompt as before. vLLM's parser then reads
the reply from its start, the client is sent only what it lacks, and the whole reply replaces the cut one.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from turnstile.history.messages import Message, text_of
from turnstile.history.policy import Policy, Tokens
from turnstile.sessions.items import Item, from_messages, to_messages
from turnstile.stops.reply import Span


class _GrowingText:
    """The reasoning or the content of a reply that is being parsed again from its start."""

    def __init__(self, sent: str) -> None:
        self.sent = sent
        self.parsed: str | None = None

    def add(self, text: str | None) -> str | None:
        """Take the parser's next piece, and return what the client does not have of it."""
        before = self.parsed or ""
        self.parsed = before + (text or "")
        # A parser may strip a whole reply and not a streamed one, so leading white space is not compared.
        sent, parsed = self.sent.lstrip(), self.parsed.lstrip()
        if not sent or len(before.lstrip()) >= len(sent):
            return text
        shared = sum(takewhile(bool, map(str.__eq__, sent, parsed)))
        known = len(self.parsed) - len(parsed) + shared
        return self.parsed[max(known, len(before)) :] or None

    def whole(self, added: str) -> str:
        """The text from its start. If the parser was not run again, that is what was sent plus `added`."""
        return self.sent + added if self.parsed is None else self.parsed


class Continuation:
    """A cut reply that the current turn continues."""

    def __init__(self, written: Sequence[Span], items: Sequence[Item]) -> None:
        """`written` is what the model wrote, and `items` are what the client was sent of it.

        If `written` is empty, the reply begins afresh.
        """
        self.written = written
        self.text = "".join(span.text for span in written)
        """The reply so far, as a parser reads it."""
        self.raw = "".join(span.raw for span in written)
        """The reply so far, as it goes into the prompt: with any special tokens that `text` hides."""
        self.items = items
        self.message = as_message(items if self.raw else ())
        self.reasoning = _GrowingText(self.message["reasoning"])
        self.content = _GrowingText(self.message["content"])
        self.whole_calls = [call for call in _calls(items) if call.get("status") != "incomplete"]
        """The calls that the client has in full. A call that was cut is sent again from its start."""

    def whole(self, outputs: Sequence[Item]) -> list[Item]:
        """The reply from its start, given this turn's `outputs`. Its text items keep their earlier ids."""
        added = as_message(outputs)
        earlier = _calls(self.items) if self.content.parsed is None else self.whole_calls
        calls = [*earlier, *_calls(outputs)]
        reasoning, content = self.reasoning.whole(added["reasoning"]), self.content.whole(added["content"])
        texts = from_messages([{"role": "assistant", "reasoning": reasoning, "content": content}])
        if calls and not content:
            texts.pop()
        ids = {item["type"]: item["id"] for item in (*outputs, *self.items)}
        return [*({**item, "id": ids.get(item["type"], item["id"])} for item in texts), *calls]

    def stored(self, whole: Sequence[Item]) -> tuple[Sequence[Item], Sequence[str]]:
        """The items to store for the `whole` reply, and the ids of the stored items that they replace.

        A reply of plain text replaces nothing. Only its new text is stored, and `items.joined` appends that.
        """
        had, text = self.content.sent, text_of(whole[0])
        if all(item["type"] == "message" for item in (*self.items, *whole)) and text.startswith(had):
            (rest,) = from_messages([{"role": "assistant", "content": text[len(had) :]}])
            return [{**whole[0], "content": rest["content"]}], ()
        return whole, [item["id"] for item in self.items]


def as_message(reply: Iterable[Item]) -> Message:
    """The items of one reply as a single chat message."""
    messages = to_messages(
        item for item in reply if item["type"] in ("message", "reasoning", "function_call")
    )
    return {
        "role": "assistant",
        "content": "".join(map(text_of, messages)),
        "reasoning": "".join(message.get("reasoning", "") for message in messages),
        "tool_calls": [call for message in messages for call in message.get("tool_calls", ())],
    }


def without_empty_replies(items: Iterable[Item], policy: Policy) -> list[Item]:
    """Leave out each reply that was cut before its answer began, because models imitate an empty turn."""
    keep_thoughts = policy.tokens is Tokens.SAMPLED  # That policy promises to keep every thought.
    kept: list[Item] = []
    for item in items:
        kept.append(item)
        length = empty_reply(kept)
        if length and not (keep_thoughts and kept[-length].get("type") == "reasoning"):
            del kept[-length:]
    return kept


def empty_reply(items: Sequence[Item]) -> int:
    """How many items at the end are a reply that was cut before its answer began."""
    if not items or items[-1].get("status") != "incomplete":
        return 0
    if items[-1].get("role") == "assistant" and not text_of(items[-1]).strip():
        return 2 if len(items) > 1 and items[-2].get("type") == "reasoning" else 1
    return int(items[-1].get("type") == "reasoning")


def _calls(items: Iterable[Item]) -> list[Item]:
    return [item for item in items if item["type"].endswith("_call")]
