"""Encrypting a thought as `encrypted_content`, for a client that keeps it and sends it back.

To *seal* is to encrypt, and to *open* is to decrypt. The keys are the operator's `encryption_keys`. Without
those, the replicas share a random key through the store:

    sealing    key           the key that seals
               key:RANDOM    each key that opens; `turnstile store copy` adds those of the source store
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
"""Twenty years, because a client may keep a sealed thought for as long as it likes."""
_RETRY, _REFRESH = 1.0, 60.0


class Seal:
    """Seals and opens one owner's thoughts. The first of the keys seals, and any of them opens."""

    def __init__(self, keys: Sequence[bytes], owner: str) -> None:
        self._fernet = MultiFernet([Fernet(urlsafe_b64encode(hashlib.sha256(key).digest())) for key in keys])
        self._owner = owner

    def sealed(self, thought: str) -> str:
        return self._fernet.encrypt(encode([self._owner, thought])).decode()

    def opened(self, sealed: str) -> str | None:
        """The thought, or None unless it was sealed with one of the keys and for this owner."""
        with suppress(InvalidToken, ValueError):
            owner, thought = decode(self._fernet.decrypt(sealed))
            return str(thought) if owner == self._owner else None
        return None


class Keys:
    """The keys that this process knows.

    They are kept in memory, so no request waits for the store to get them, and they outlast an outage.
    """

    def __init__(self, given: Sequence[str]) -> None:
        self._keys = [key.encode() for key in given]
        self._awaits_store = False
        """Whether we have no key yet because the store, which is to provide it, could not be reached."""

    def seal_for(self, owner: str) -> Seal | None:
        return Seal(self._keys, owner) if self._keys else None

    def opened(self, sealed: str, owner: str) -> str | None:
        if self._awaits_store:
            raise Unavailable("The store is unavailable, and has the key for `encrypted_content`.")
        seal = self.seal_for(owner)
        return seal.opened(sealed) if seal else None

    async def read(self, store: Store) -> None:
        """Read the keys from the store. If it has none, write the keys that we know, or else a new one.

        So the first replica creates the key, and any running replica restores it if the store has lost it.
        """
        self._awaits_store = not self._keys
        with suppress(Unavailable):
            while "key" not in (held := await store.read_folder(_FOLDER)):
                keys = self._keys or [secrets.token_hex(32).encode()]
                put = {"key": keys[0]} | {f"key:{secrets.token_hex(8)}": key for key in keys}
                change = Change(_FOLDER, put=put, ttl=_TTL, essential=True)
                await store.write([change], {(_FOLDER, "key"): None})
            self._keys = list(dict.fromkeys([held["key"], *held.values(), *self._keys]))
            self._awaits_store = False

    async def follow(self, store: Store) -> None:
        while True:
            await asyncio.sleep(_RETRY if self._awaits_store else _REFRESH)
            await self.read(store)


NO_KEYS = Keys(())
