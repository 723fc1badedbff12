"""One small interface, and the stores behind it."""

from pathlib import Path

from turnstile.sessions.stores.base import TIMEOUT, Change, Place, Store
from turnstile.sessions.stores.postgres import PostgresStore
from turnstile.sessions.stores.sqlite import SqliteStore
from turnstile.sessions.stores.valkey import ValkeyStore

__all__ = ["Change", "Place", "Store", "open_store"]


async def open_store(url: str, timeout: float = TIMEOUT, *, create: bool = True) -> Store:  # noqa: ASYNC109
    """Raises `StartError` if the store can never work; one that is merely down may yet come up.

    It counts as down once it has been silent for `timeout` seconds. Without `create`, PostgreSQL must have
    our tables already.
    """
    store: Store
    if url.startswith("sqlite:///"):
        store = SqliteStore(Path(url.removeprefix("sqlite:///")), timeout)
    elif url.startswith(("postgresql://", "postgres://")):
        store = PostgresStore(url, timeout, create=create)
    else:
        store = ValkeyStore(url, timeout)
    await store.open()
    return store
