"""Owners, as the store knows them: hashes, so that it holds neither a key nor a name."""

import hashlib

from turnstile.settings import Settings


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()


ANONYMOUS = _hashed("")
"""The one owner of a server that has neither API keys nor an `owner_header`."""


def of_key(key: str, settings: Settings) -> str:
    """A key that replaced another is the same owner."""
    return _hashed(f"key {settings.rotated_keys.get(key, key)}")


def of_header(value: str) -> str:
    return _hashed(f"header {value}")


def candidates(name: str, settings: Settings) -> set[str]:
    """Whom an operator may mean by `name`: that API key, that value of the header, or that very hash."""
    # A server reads a header's bytes as Latin-1, and a client most often sends UTF-8.
    as_read = name.encode(errors="surrogateescape").decode("latin-1")
    return {of_key(name, settings), of_header(name), of_header(as_read), name}
