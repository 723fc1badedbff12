"""A store holds folders of named values. A folder expires as a whole, and a write is all or nothing."""

import logging
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from turnstile import metrics
from turnstile.errors import StartError, Unavailable

logger = logging.getLogger(__name__)

FORMAT = 1
"""The version of everything stored: the tables or keys, and the values in them."""

TIMEOUT = 2.0
"""Seconds after which a store that does not answer counts as down."""

SLACK = 1.01
"""A folder's life is multiplied by this, so that a renewal soon afterwards has nothing to write."""

PAGE = 1000
"""About how many folders a page of a scan holds."""

Place = tuple[str, str]
"""A folder, and a name in it."""


@dataclass(frozen=True, slots=True)
class Change:
    """What to do to one folder: `clear` it, then `remove` names, then `put` values, then renew it.

    A change with only a `ttl` renews the folder if it exists, and does not create it.
    """

    folder: str
    clear: bool = False
    remove: Collection[str] = ()
    put: Mapping[str, bytes] = field(default_factory=dict)
    ttl: float = 0
    """The folder lives for at least this many seconds more."""
    essential: bool = False
    """Whether its write is tried even on a full store, because it finishes or deletes something."""

    @property
    def only_renews(self) -> bool:
        return not (self.clear or self.remove or self.put)


def needs_room(changes: Sequence[Change]) -> bool:
    """Whether a full store refuses this write."""
    return any(change.put for change in changes) and not any(change.essential for change in changes)


@dataclass(frozen=True, slots=True)
class Usage:
    size: int
    """The store's size in bytes, or 0 if the store's user is not allowed to ask."""
    capacity: int | None
    """The size in bytes at which the store is full, or None if that is unknown."""


class Store(Protocol):
    """Reads and writes raise `Unavailable` while the store is down, and work again once it is back."""

    location: str
    """The store's address without any password, so that it can be logged."""

    async def open(self) -> None: ...

    async def read(self, places: Sequence[Place]) -> list[bytes | None]: ...

    async def read_folder(self, folder: str) -> dict[str, bytes]: ...

    async def write(
        self, changes: Sequence[Change], expect: Mapping[Place, bytes | None] | None = None
    ) -> bool:
        """Apply all the changes if each place in `expect` holds that value, and otherwise none.

        Returns whether they were applied. An expected value of None means that the place must be empty. After
        `Unsettled`, the changes may or may not have been applied. After any other error, they were not.
        """

    def scan(self, prefix: str = "") -> AsyncIterator[dict[str, float]]:
        """The folders whose names begin with `prefix`, a page at a time, each with the seconds it has left.

        A folder that exists for the whole scan is given at least once.
        """

    async def usage(self) -> Usage: ...

    async def close(self) -> None: ...


class Health:
    """Counts every failure, but logs only when the store goes down or comes back."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._down = False

    def failed(self, error: Exception) -> Unavailable:
        metrics.store_errors.inc()
        if not self._down:
            logger.error("The store at %s is unavailable: %s", self._location, described(error))
        self._down = True
        return Unavailable("The conversation store is unavailable; try again shortly.")

    def worked(self) -> None:
        if self._down:
            logger.info("The store at %s is back.", self._location)
        self._down = False


def described(error: BaseException) -> str:
    """The error's message on one line. A driver's `repr` may leave the message out."""
    return " ".join(str(error).split()).rstrip(".") or "it does not answer"


def cannot_work(location: str, error: BaseException) -> StartError:
    return StartError(f"The store at {location} cannot be used: {described(error)}.")


def check_format(found: int, location: str) -> None:
    if found > FORMAT:
        raise StartError(
            f"The store at {location} has format {found}, but this release reads only up to {FORMAT}; "
            "upgrade Turnstile or name another store."
        )


def unreadable() -> StartError:
    """The error for a URL that cannot be parsed. It quotes nothing, as any part may belong to a password."""
    return StartError(
        "The setting store is wrong: its host, port or options cannot be read. "
        "Any / ? or # in its password must be percent-encoded."
    )
