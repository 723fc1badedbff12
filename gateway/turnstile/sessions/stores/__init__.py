"""One small interface, and the stores behind it."""

from pathlib import Path

from turnstile.sessions.stores.base import TIMEOUT, Change, Place, Store
from turnstile.sessions.stores.postgres import PostgresStore
from turnstile.sessions.stores.sqlite import SqliteStore
from turnstile.sessions.stores.valkey import ValkeyStore

__all__ = ["Change", "Place", "Store", "open_store"]


async def open_store(url: str, timeout: float = TIMEOUT, *, create: bool = True) -> Store:  # noqa: ASYNC109
    """Open the store at `url`. Raises `StartError` if it can never work, but not if it is merely down.

    A store counts as down once it has not answered for `timeout` seconds. If `create` is False, a PostgreSQL
    database must already have our tables.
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
