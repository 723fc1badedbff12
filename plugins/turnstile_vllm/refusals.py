"""Getting a refusal out through vLLM's handlers."""

from collections.abc import Iterator
from contextlib import contextmanager

from turnstile.errors import Refusal
from turnstile.inflight.turn import current_turn


@contextmanager
def reported() -> Iterator[None]:
    """Leave a refusal on the turn, so that it is what the client gets, whatever vLLM makes of it."""
    try:
        yield
    except Refusal as refusal:
        if turn := current_turn.get():
            turn.refusal = refusal
        raise
