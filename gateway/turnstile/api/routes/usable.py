"""Refusing an item that no prompt could hold.

A turn's own items are stored only once they have been in a prompt. Those that a client adds by themselves
have not, and a bad one would fail every later turn.
"""

from collections.abc import Iterable

from pydantic_core import PydanticSerializationError, to_json

from turnstile.errors import Refusal
from turnstile.model import MediaFault
from turnstile.sessions.items import Item


async def check_usable(items: Iterable[Item], media_fault: MediaFault) -> None:
    for index, item in enumerate(items):
        if fault := _text_fault(item) or await media_fault(item):
            raise Refusal(f"`items[{index}]` cannot be used: {fault.rstrip('.')}.", f"items[{index}]")


def _text_fault(item: Item) -> str | None:
    try:
        to_json(item)
    except PydanticSerializationError:
        return "it holds half of a surrogate pair, which is no character"
    return None
