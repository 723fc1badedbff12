"""Reading a background response's events, on any replica, while it runs and afterwards."""

from dataclasses import dataclass, field, replace

from turnstile.errors import NotFound
from turnstile.sessions.codec import decode
from turnstile.sessions.events import Event, batch_name, events_in
from turnstile.sessions.progress import Progress
from turnstile.sessions.stores import Place, Store

_FEW, _MANY = 4, 32
"""How many batches to read at once: few when keeping up with a stream, and many when catching up."""


@dataclass(slots=True)
class Cursor:
    """How far one reader has got in a response's event log."""

    folder: str
    lease: Place
    version: str
    progress: Progress = field(default_factory=Progress)
    batches: int = 0
    next_number: int = 0
    """The sequence number of the next event to be read."""
    is_behind: bool = True
    """Whether the store may already hold more batches than were read."""
    has_writer: bool = True
    """Whether the response's lease was held at the last read."""

    def copy(self) -> "Cursor":
        return replace(self, progress=self.progress.copy())

    async def read(self, store: Store) -> list[Event]:
        """The next events, if there are any yet. Raises `NotFound` once the response has been deleted."""
        numbers = range(self.batches, self.batches + (_MANY if self.is_behind else _FEW))
        link, holder, *batches = await store.read(
            [(self.folder, "link"), self.lease, *((self.folder, batch_name(number)) for number in numbers)]
        )
        if link is None or decode(link)["version"] != self.version:
            raise NotFound("response")
        events: list[Event] = []
        for batch in batches:
            if batch is None:
                break
            events += events_in(batch)
            self.batches += 1
        self.progress.take(events)
        self.next_number = events[-1]["sequence_number"] + 1 if events else self.next_number
        self.is_behind, self.has_writer = self.batches == numbers.stop, holder is not None
        return events
