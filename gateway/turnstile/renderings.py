"""Keeping the rendering of each long chat, so that its next turn needs only an excerpt rendered."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from itertools import islice

from cachetools import LRUCache
from pydantic_core import to_json

from turnstile.history.messages import Message

_REPLIES_BACK = 3
"""How many replies a chat may have gained since it was last rendered here, and still be found."""


class Renderings:
    """A cache of rendered chats that holds at most about `size` bytes. Its keys come from `keys_of`."""

    def __init__(self, size: int) -> None:
        self._texts: LRUCache[bytes, str] = LRUCache(size, sys.getsizeof)

    def find(self, keys: dict[int, bytes]) -> tuple[int, str] | None:
        """The longest start of the chat that is in the cache: its number of messages, and its text."""
        return next(((count, text) for count, key in keys.items() if (text := self._texts.get(key))), None)

    def keep(self, keys: dict[int, bytes], text: str) -> None:
        """Store the rendering of a whole chat, and remove the renderings of its earlier turns."""
        for key in keys.values():
            self._texts.pop(key, None)
        if sys.getsizeof(text) <= self._texts.maxsize:
            self._texts[keys[max(keys)]] = text


def keys_of(scope: bytes, messages: Sequence[Message]) -> dict[int, bytes]:
    """The cache keys of the whole chat and of its last few prompts, by number of messages, longest first.

    An earlier prompt is the start of the chat up to one of its replies. `scope` must cover the owner, and
    everything besides the messages that a rendering depends on.
    """
    digest, keys, done = hashlib.sha256(scope), {}, 0
    for count in sorted([*islice(_replies_from_the_end(messages), _REPLIES_BACK), len(messages)]):
        # Storing a message changes the order of its fields. vLLM reads them by name, so their order must not
        # change the key.
        written = to_json([sorted(message.items()) for message in messages[done:count]])
        digest.update(b",")
        digest.update(memoryview(written)[1:-1])
        keys[count], done = digest.digest(), count
    return dict(reversed(keys.items()))


def last_reply(messages: Sequence[Message]) -> int | None:
    """The index of the last assistant message. One that opens the chat does not count."""
    return next(_replies_from_the_end(messages), None)


def _replies_from_the_end(messages: Sequence[Message]) -> Iterator[int]:
    return (at for at in range(len(messages) - 1, 0, -1) if messages[at].get("role") == "assistant")
