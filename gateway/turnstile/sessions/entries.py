"""One stored turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap

from turnstile.errors import Refusal
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.items import Item, joined
from turnstile.sessions.notebook import StoredNote
from turnstile.settings import Settings
from turnstile.stops.reply import Span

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
    cut: tuple[Sequence[Span], int] | None = None
    """Of a reply that was cut: what the model wrote, and how many items it has."""
    replaces: Sequence[str] = ()
    """The ids of a cut reply's items, if these items are that reply made longer."""

    @staticmethod
    def encode(
        items: Sequence[Item],
        response: str | None = None,
        cut: tuple[Sequence[Span], int] | None = None,
        replaces: Sequence[str] = (),
    ) -> bytes:
        rare = {name: value for name, value in (("cut", cut), ("replaces", replaces)) if value}
        return encode({"items": items, "response": response, **rare})

    @classmethod
    def decode(cls, turn: bytes, note: bytes | None) -> "Entry":
        value, stored_note = decode(turn), StoredNote.decode(note) if note else None
        if cut := value.get("cut"):
            cut = list(starmap(Span, cut[0])), cut[1]
        return cls(value["items"], value["response"], stored_note, len(turn), cut, value.get("replaces", ()))


def items_of(entries: Iterable[Entry]) -> list[Item]:
    items: list[Item] = []
    for entry in entries:
        while items and items[-1]["id"] in entry.replaces:
            items.pop()
        items += entry.items
    return joined(items)


def check_size(size: int, settings: Settings, field: str) -> None:
    if size > settings.max_conversation_size:
        raise Refusal(
            f"The conversation would pass this server's limit of {settings.max_conversation_size:d} bytes; "
            "start a new one.",
            field,
        )
