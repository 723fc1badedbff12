"""A shared store on disk: PostgreSQL."""

from turnstile.sessions.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
