"""One small interface, and the stores behind it."""

from pathlib import Path

from turnstile.sessions.stores.base import Change, Place, Store
from turnstile.sessions.stores.sqlite import SqliteStore
from turnstile.sessions.stores.valkey import ValkeyStore

__all__ = ["Change", "Place", "Store", "open_store"]


async def open_store(url: str) -> Store:
    """Raises `StartError` if the store can never work; one that is merely down may yet come up."""
    store: Store
    if url.startswith("sqlite:///"):
        store = SqliteStore(Path(url.removeprefix("sqlite:///")))
    else:
        store = ValkeyStore(url)
    await store.open()
    return store
