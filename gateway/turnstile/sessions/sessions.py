"""Everything that is kept in one store."""

from collections.abc import Hashable, Sequence

from turnstile.sessions.cache import Cache
from turnstile.sessions.conversations import Conversations
from turnstile.sessions.entries import Entry
from turnstile.sessions.notebook import Notebook
from turnstile.sessions.repeats import Repeats
from turnstile.sessions.responses import Responses
from turnstile.sessions.room import Room
from turnstile.sessions.stores import Store
from turnstile.sessions.trajectories.stored import Trajectories
from turnstile.settings import Settings


class Sessions:
    def __init__(self, store: Store, settings: Settings) -> None:
        # The notes of `store: false` requests exist only in memory. They get a cache of their own, so that
        # values which could be read again do not evict them.
        self._unstored = Cache(settings.store_cache_size // 4)
        self._cache = Cache(settings.store_cache_size - settings.store_cache_size // 4)
        self.store = store
        self.settings = settings
        self.conversations = Conversations(store, settings, self._cache)
        self.responses = Responses(store, settings, self._cache)
        self.repeats = Repeats(store, settings)
        self.room = Room(store)
        self.trajectories = Trajectories(store, settings, self._cache, self.room)
        self.is_closed = False

    async def close(self) -> None:
        await self.responses.events.close()
        self.is_closed = True
        await self.store.close()

    def notebook(
        self,
        entries: Sequence[Entry] | None = None,
        *,
        epoch: Hashable = None,
        owner: str = "",
        private: bool = False,
    ) -> Notebook:
        """A notebook for these stored `entries` or, if that is None, for a resent transcript."""
        known = None if entries is None else {entry.note.key: entry.note for entry in entries if entry.note}
        return Notebook(
            self.store,
            self._cache,
            self.settings.store_ttl,
            known,
            epoch=epoch,
            owner=owner,
            unstored=self._unstored,
            private=private,
        )
