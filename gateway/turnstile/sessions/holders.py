"""An item's id ends with the id of its *holder*, the conversation or response that it was stored in:

    msg_5d41402abc4b2a76_resp_8277e0910d750195

So a reference to an item can be resolved from its id alone. An index of items would have to be renewed and
deleted along with every holder.
"""

import re
from collections.abc import Iterable

from turnstile.sessions.items import Item

_ID = re.compile(r"(?P<own>[a-z]+_[0-9a-f]{16})[0-9a-f]*(_(?P<holder>.+))?", re.DOTALL)


def held_id(item_id: str, holder: str | None) -> str:
    """The item's id with `holder` appended. An id that already names a holder is returned unchanged."""
    parts = _ID.fullmatch(item_id)
    return f"{parts['own']}_{holder}" if holder and parts and not parts["holder"] else item_id


def held(items: Iterable[Item], holder: str | None) -> list[Item]:
    return [{**item, "id": held_id(item["id"], holder)} for item in items]


def holder_of(item_id: str) -> str | None:
    parts = _ID.fullmatch(item_id)
    return parts["holder"] if parts else None
