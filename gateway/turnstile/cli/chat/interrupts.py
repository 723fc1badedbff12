"""Making Ctrl-C cancel a reply.

Closing the connection would also stop the engine, but the turn would not be stored. After a cancel the
stream ends normally, and the conversation keeps what the user saw.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from turnstile.cli.errors import Failure
from turnstile.cli.remote import Remote

_RETRY_SECONDS = 0.1


@contextmanager
def cancelling(remote: Remote, request_id: str) -> Iterator[None]:
    """Within this, the first Ctrl-C cancels the request, and a second raises `KeyboardInterrupt`."""
    over = Event()

    def cancel() -> None:
        # A quick Ctrl-C can overtake the request itself, and then the server knows no such id yet.
        while not over.is_set():
            with suppress(Failure):
                remote.post(f"/v1/requests/{request_id}/cancel", {})
                return
            over.wait(_RETRY_SECONDS)

    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # On a thread, because the code that was interrupted may hold the lock of httpx's pool.
        Thread(target=cancel, daemon=True).start()

    before = signal.signal(signal.SIGINT, interrupted)
    try:
        yield
    finally:
        over.set()
        signal.signal(signal.SIGINT, before)
