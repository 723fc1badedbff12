"""Keeping the rendering of each long chat, so that its next turn needs only an excerpt rendered."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from itertools import islice

from cachetools import LRUCache
from pydantic_core import to_json

from turnstile.history.messages import Message

_REPLIES_BACK = 3
"""How many replies a request may have gained since the one that was rendered here."""


class Renderings:
    """It holds at most about `size` bytes."""

    def __init__(self, size: int) -> None:
        self._texts: LRUCache[bytes, str] = LRUCache(size, sys.getsizeof)

    def find(self, keys: dict[int, bytes]) -> tuple[int, str] | None:
        """The longest start of a chat that has been rendered: how many messages, and their text."""
        return next(((count, text) for count, key in keys.items() if (text := self._texts.get(key))), None)

    def keep(self, keys: dict[int, bytes], text: str) -> None:
        """The rendering of a whole chat takes the place of those of its earlier turns."""
        for key in keys.values():
            self._texts.pop(key, None)
        if sys.getsizeof(text) <= self._texts.maxsize:
            self._texts[keys[max(keys)]] = text


def keys_of(scope: bytes, messages: Sequence[Message]) -> dict[int, bytes]:
    """For the whole chat and for the starts that were its last prompts, by their lengths, longest first.

    `scope` is all else that a rendering depends on, and its owner.
    """
    digest, keys, done = hashlib.sha256(scope), {}, 0
    for count in sorted([*islice(_replies_from_the_end(messages), _REPLIES_BACK), len(messages)]):
        # A message's fields have another order once it has been stored, and vLLM reads them by name.
        written = to_json([sorted(message.items()) for message in messages[done:count]])
        digest.update(b",")
        digest.update(memoryview(written)[1:-1])
        keys[count], done = digest.digest(), count
    return dict(reversed(keys.items()))


def last_reply(messages: Sequence[Message]) -> int | None:
    return next(_replies_from_the_end(messages), None)


def _replies_from_the_end(messages: Sequence[Message]) -> Iterator[int]:
    return (at for at in range(len(messages) - 1, 0, -1) if messages[at].get("role") == "assistant")
