"""Refusing an item that could never be rendered into a prompt.

A turn's own items are stored only after they have been rendered. Items that a client adds directly to a
conversation have not been, and a bad one would make every later turn fail.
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
