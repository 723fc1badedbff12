"""An item's id ends with that of its *holder*, the conversation or response that it was stored in:

    msg_5d41402abc4b2a76_resp_8277e0910d750195

So a reference to an item is resolved without an index, which would have to expire and be deleted with it.
"""

import re
from collections.abc import Iterable

from turnstile.sessions.items import Item

_ID = re.compile(r"(?P<own>[a-z]+_[0-9a-f]{16})[0-9a-f]*(_(?P<holder>.+))?", re.DOTALL)


def held_id(item_id: str, holder: str | None) -> str:
    """An id that names a holder already stays as it is."""
    parts = _ID.fullmatch(item_id)
    return f"{parts['own']}_{holder}" if holder and parts and not parts["holder"] else item_id


def held(items: Iterable[Item], holder: str | None) -> list[Item]:
    return [{**item, "id": held_id(item["id"], holder)} for item in items]


def holder_of(item_id: str) -> str | None:
    parts = _ID.fullmatch(item_id)
    return parts["holder"] if parts else None
