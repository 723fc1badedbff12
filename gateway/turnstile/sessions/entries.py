"""One stored turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from turnstile.errors import Refusal
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.items import Item, joined
from turnstile.sessions.notebook import StoredNote
from turnstile.settings import Settings

CACHE_SIZE = 128 * 2**20
"""How many stored bytes a process keeps parsed, of conversations and again of responses."""


@dataclass(frozen=True, slots=True)
class Entry:
    """Shared between requests through the cache, so nobody may change its items."""

    items: Sequence[Item]
    response: str | None
    """The folder of a stored response that holds a copy of the items."""
    note: StoredNote | None
    size: int

    @staticmethod
    def encode(items: Sequence[Item], response: str | None = None) -> bytes:
        return encode({"items": items, "response": response})

    @classmethod
    def decode(cls, turn: bytes, note: bytes | None) -> "Entry":
        value = decode(turn)
        return cls(value["items"], value["response"], StoredNote.decode(note) if note else None, len(turn))


def items_of(entries: Iterable[Entry]) -> list[Item]:
    return joined(item for entry in entries for item in entry.items)


def check_size(size: int, settings: Settings, field: str) -> None:
    if size > settings.max_conversation_size:
        raise Refusal(
            f"The conversation would pass this server's limit of {settings.max_conversation_size:d} bytes; "
            "start a new one.",
            field,
        )
