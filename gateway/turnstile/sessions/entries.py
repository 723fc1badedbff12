"""One stored turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from turnstile.errors import Refusal
from turnstile.sessions.cache import footprint
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.items import Item, joined
from turnstile.sessions.notebook import StoredNote
from turnstile.settings import Settings
from turnstile.stops.reply import Span

CACHE_SIZE = 128 * 2**20
"""The bytes of memory for parsed entries, where no cache is given. A server's is `store_cache_size`."""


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
    repeat: str | None = None
    """The folder of an `Idempotency-Key`, whose result quotes the items."""
    copies: int = 0
    """The bytes of that result and of the stored response."""
    noted: int = 0
    """The bytes of the note and its ids."""
    footprint: int = 0
    """The memory that all this takes."""
    deleted: Sequence[str] = ()
    """The ids of thoughts that went with a deleted item. A client that deletes them next is not refused."""

    @property
    def total(self) -> int:
        """All the bytes that the turn has stored."""
        return self.size + self.copies + self.noted

    @staticmethod
    def encode(
        items: Sequence[Item],
        response: str | None = None,
        cut: tuple[Sequence[Span], int] | None = None,
        replaces: Sequence[str] = (),
        repeat: str | None = None,
        copies: int = 0,
        deleted: Sequence[str] = (),
    ) -> bytes:
        optional = {"cut": cut, "replaces": replaces, "repeat": repeat, "copies": copies, "deleted": deleted}
        given = {name: value for name, value in optional.items() if value}
        return encode({"items": items, "response": response, **given})

    @classmethod
    def decode(cls, turn: bytes, note: bytes | None) -> "Entry":
        value, stored_note = decode(turn), StoredNote.decode(note) if note else None
        if cut := value.get("cut"):
            cut = list(starmap(Span, cut[0])), cut[1]
        entry = cls(
            value["items"],
            value["response"],
            stored_note,
            len(turn),
            cut,
            value.get("replaces", ()),
            value.get("repeat"),
            value.get("copies", 0),
            len(note) + stored_note.size if note and stored_note else 0,
            deleted=value.get("deleted", ()),
        )
        return replace(entry, footprint=footprint(entry))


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
