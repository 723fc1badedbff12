"""What belongs to one process: its settings, model, store, engine, live turns and tasks.

The life of a request is in `turnstile.inflight.turn`.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from turnstile.apis import Api
from turnstile.history.messages import Message
from turnstile.history.policy import Fallback, Policy
from turnstile.history.profile import Profile
from turnstile.history.prompt import Prompt
from turnstile.history.template import Template
from turnstile.history.truncation import Window
from turnstile.inflight.cancels import Cancels
from turnstile.inflight.engine import Choice, Engine, NoEngine
from turnstile.inflight.options import downgrade
from turnstile.inflight.registry import Inflight
from turnstile.inflight.turn import Turn, current_turn
from turnstile.model import Model
from turnstile.sessions.items import Item
from turnstile.sessions.sealing import Keys
from turnstile.sessions.session import Sessions
from turnstile.sessions.stores import Store
from turnstile.settings import Settings
from turnstile.tasks import Tasks, keep_running

logger = logging.getLogger(__name__)  # Nothing here logs, but the name was released.


class Gateway:
    def __init__(
        self,
        settings: Settings,
        model: Model,
        store: Store | None,
        *,
        keyed: bool,
        engine: Engine | None = None,
        keep_alive: float = 0,
        trace: Callable[[Turn], None] | None = None,
    ) -> None:
        """`keyed` says that the server checks API keys.

        A stream that has been quiet for `keep_alive` seconds gets an SSE comment; 0 turns that off.
        `trace` is called with each turn once it has closed.
        """
        self.settings = settings
        self.model = model
        self.keyed = keyed
        self.engine = engine or NoEngine()
        self.engine_trouble: Callable[[], str | None] = self.engine.trouble
        """Asked by `/ready` and `/live`. A program with an engine of its own may replace it."""
        self.keep_alive = keep_alive
        self.sessions = Sessions(store, settings) if store else None
        self.keys = Keys(settings.encryption_keys)
        self.inflight = Inflight(self.engine)
        self._trace = trace
        self._tasks = Tasks()
        self.cancels = Cancels(self.inflight, store, self._tasks)
        if store:
            self.spawn(keep_running(self.cancels.listen))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until it ends or the gateway closes."""
        return self._tasks.spawn(work)

    @asynccontextmanager
    async def serving(self, turn: Turn) -> AsyncIterator[None]:
        """Open the turn and make it the `current_turn`, then close it when the block ends.

        A background response outlives the block, and is closed when its worker has ended.
        """
        token = current_turn.set(turn)
        self.inflight.open(turn)
        try:
            await turn.load(self.sessions)
            yield
        except BaseException:
            if not turn.worker:
                await turn.fail()
            raise
        finally:
            current_turn.reset(token)
            if turn.worker:
                self.spawn(self._retire(turn))
            else:
                await self._retire(turn)

    async def _retire(self, turn: Turn) -> None:
        try:
            await turn.unload()
        finally:
            self.inflight.close(turn)
            if self._trace:
                self._trace(turn)

    async def close(self) -> None:
        await self._tasks.close()
        await self.engine.close()
        if self.sessions:
            await self.sessions.close()

    # These have moved to `turnstile.inflight`. They stay here because they were released.

    def giving_way(self, policy: Policy, obstacle: Fallback, api: Api) -> Policy:
        return downgrade(policy, obstacle, api)

    async def prompt(
        self,
        turn: Turn,
        messages: Sequence[Message],
        profile: Profile,
        template: Template,
        window: Window | None,
    ) -> Prompt:
        return await turn.build_prompt(messages, profile, template, window, self.sessions)

    async def commit(
        self,
        turn: Turn,
        choice: Choice,
        reply: Sequence[Message],
        items: Sequence[Item] | None = None,
        response: Mapping[str, Any] | None = None,
    ) -> None:
        await turn.commit(choice, reply, items, response)
