"""A thought as `encrypted_content`, for a client that keeps it and sends it back.

The key is the operator's, or else a random one that the replicas share through the store:

    sealing    key      the one that seals
               key:N    each that opens. `turnstile store copy` adds those of another store.
"""

import asyncio
import hashlib
import secrets
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from turnstile.errors import Unavailable
from turnstile.sessions.codec import decode, encode
from turnstile.sessions.stores import Change, Store

_FOLDER = "sealing"
_TTL = 20 * 365 * 86400.0
"""A client may keep a thought for as long as it likes."""
_RETRY, _REFRESH = 1.0, 60.0


class Seal:
    """The first of the keys seals, and any of them opens."""

    def __init__(self, keys: Sequence[bytes], owner: str) -> None:
        self._fernet = MultiFernet([Fernet(urlsafe_b64encode(hashlib.sha256(key).digest())) for key in keys])
        self._owner = owner

    def sealed(self, thought: str) -> str:
        return self._fernet.encrypt(encode([self._owner, thought])).decode()

    def opened(self, sealed: str) -> str | None:
        """None unless it was sealed with one of the keys, for this owner."""
        with suppress(InvalidToken, ValueError):
            owner, thought = decode(self._fernet.decrypt(sealed))
            return str(thought) if owner == self._owner else None
        return None


class Keys:
    """No request waits for the store on their account, and a key that is known outlasts an outage."""

    def __init__(self, given: Sequence[str]) -> None:
        self._keys = [key.encode() for key in given]
        self._is_due = False
        """Whether the store is to give a key, and has not yet."""

    def seal_for(self, owner: str) -> Seal | None:
        return Seal(self._keys, owner) if self._keys else None

    def opened(self, sealed: str, owner: str) -> str | None:
        if self._is_due:
            raise Unavailable("The store is unavailable, and has the key for `encrypted_content`.")
        seal = self.seal_for(owner)
        return seal.opened(sealed) if seal else None

    async def read(self, store: Store) -> None:
        """The first replica makes the key. If the store has lost it, one that knows it puts it back."""
        self._is_due = not self._keys
        with suppress(Unavailable):
            while "key" not in (held := await store.read_folder(_FOLDER)):
                keys = self._keys or [secrets.token_hex(32).encode()]
                put = {"key": keys[0]} | {f"key:{secrets.token_hex(8)}": key for key in keys}
                change = Change(_FOLDER, put=put, ttl=_TTL, essential=True)
                await store.write([change], {(_FOLDER, "key"): None})
            self._keys, self._is_due = list(dict.fromkeys([held["key"], *held.values(), *self._keys])), False

    async def follow(self, store: Store) -> None:
        while True:
            await asyncio.sleep(_RETRY if self._is_due else _REFRESH)
            await self.read(store)


NO_KEYS = Keys(())
