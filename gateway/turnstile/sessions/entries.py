"""An *entry*: the items that one turn, or one call of the Conversations API, added to a history.

It is stored as a JSON object, under `turn:N` in a conversation or `turn` in a response. The keys are `items`
and `response` and, unless they are empty, `cut`, `replaces`, `repeat`, `copies` and `deleted`. Each is
explained at the field of `Entry` with that name.
"""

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
"""The bytes of memory for parsed entries if no cache is passed in. A server uses `store_cache_size`."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A parsed entry with its note. Requests share it through the cache, so nobody may change its items."""

    items: Sequence[Item]
    response: str | None
    """The folder of a stored response that holds a copy of the items."""
    note: StoredNote | None
    size: int
    """The bytes of the encoded entry."""
    cut: tuple[Sequence[Span], int] | None = None
    """If the reply was cut: what the model wrote, and how many items the reply has."""
    replaces: Sequence[str] = ()
    """If this entry continues a cut reply and holds all of it: the ids of the cut reply's items."""
    repeat: str | None = None
    """The folder of the request's `Idempotency-Key`. The result recorded there quotes the items."""
    copies: int = 0
    """The bytes of the turn's copies: the recorded result, and the stored response."""
    noted: int = 0
    """The bytes of the note and its ids."""
    footprint: int = 0
    """The bytes of memory that this object takes."""
    deleted: Sequence[str] = ()
    """The ids of reasoning items that were deleted along with another item.

    A client that goes on to delete those by name gets no 404.
    """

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
    """The history as a client sees it, in which a continued reply appears once."""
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
