"""Owners as the store knows them: as hashes, so that it holds no API key and no user's name."""

import hashlib

from turnstile.settings import Settings


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()


ANONYMOUS = _hashed("")
"""The one owner of a server that has neither API keys nor an `owner_header`."""


def of_key(key: str, settings: Settings) -> str:
    """The owner of an API key. A key in `rotated_keys` has the same owner as the key that it replaced."""
    return _hashed(f"key {settings.rotated_keys.get(key, key)}")


def of_header(value: str) -> str:
    return _hashed(f"header {value}")


def candidates(name: str, settings: Settings) -> set[str]:
    """The owners that an operator may mean by `name`: it may be an API key, a header's value, or a hash."""
    # A server reads a header's bytes as Latin-1, and a client most often sends UTF-8.
    as_read = name.encode(errors="surrogateescape").decode("latin-1")
    return {of_key(name, settings), of_header(name), of_header(as_read), name}
