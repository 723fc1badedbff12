"""The network between a server and its store, with faults to order.

It knows no protocol. Whatever a client sends is a request, and what the store sends next is the answer.
"""

import asyncio
import math
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field

FOREVER = math.inf
"""A delay that lasts until `heal`."""


@dataclass
class Fault:
    on: bytes = b""
    """It hits the requests that contain this."""
    times: float = 1
    request_delay: float = 0
    """The request arrives even if its client has hung up by then, as a packet in flight does."""
    answer_delay: float = 0
    drops_answer: bool = False
    """The store carries out the request, and the connection is reset in place of the answer."""
    then: "Fault | None" = None
    """Begins when this one first hits."""
    hits: int = 0
    healed: asyncio.Event = field(default_factory=asyncio.Event, repr=False)

    async def wait(self, seconds):
        if seconds:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.healed.wait(), None if seconds == FOREVER else seconds)


class Proxy:
    """Runs on a thread of its own, so it keeps time while a test blocks its event loop."""

    def __init__(self, target):
        self.target = target
        """The port that new connections go to. Those that exist stay, as behind a Kubernetes Service."""
        self._faults = []
        self._links = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listener = self._run(asyncio.start_server(self._link, "127.0.0.1", 0))
        self.port = self._listener.sockets[0].getsockname()[1]

    def inject(self, **how):
        self._faults.append(fault := Fault(**how))
        return fault

    def heal(self):
        """Ends every fault, and lets through what they hold."""

        async def heal():
            while self._faults:
                self._faults.pop().healed.set()

        self._run(heal())

    def reset(self):
        """Resets every connection, and says how many there were."""

        async def reset():
            for client in self._links.values():
                _reset(client)
            return len(self._links)

        return self._run(reset())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        async def close():
            self._listener.close()
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _hit(self, request):
        for fault in self._faults:
            if fault.hits < fault.times and fault.on in request:
                fault.hits += 1
                if fault.then and fault.hits == 1:
                    self._faults.append(fault.then)
                return fault
        return None

    async def _link(self, from_client, client):
        pending = []

        async def requests():
            with suppress(OSError):
                while request := await from_client.read(2**20):
                    if fault := self._hit(request):
                        await fault.wait(fault.request_delay)
                        pending.append(fault)
                    store.write(request)
            with suppress(OSError):
                store.write_eof()

        async def answers():
            while answer := await from_store.read(2**20):
                while pending:
                    fault = pending.pop()
                    await fault.wait(fault.answer_delay)
                    if fault.drops_answer:
                        _reset(client)
                        return
                if not client.is_closing():
                    client.write(answer)

        self._links[asyncio.current_task()] = client
        with suppress(OSError, asyncio.CancelledError):
            from_store, store = await asyncio.open_connection("127.0.0.1", self.target)
            sending = asyncio.create_task(requests())
            try:
                await answers()
            finally:
                sending.cancel()
                store.close()
        client.close()
        del self._links[asyncio.current_task()]


def _reset(writer):
    with suppress(OSError):
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.transport.abort()
