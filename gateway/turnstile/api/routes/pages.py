"""Listing items a page at a time."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from turnstile.errors import NotFound
from turnstile.sessions.items import Item


class Paging(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def of(self, items: Sequence[Item]) -> dict[str, Any]:
        ordered = items if self.order == "asc" else items[::-1]
        start = 0 if self.after is None else index_of(ordered, self.after, "after") + 1
        return listing(ordered[start : start + self.limit], has_more=start + self.limit < len(ordered))


Page = Annotated[Paging, Query()]


def listing(items: Sequence[Item], *, has_more: bool = False) -> dict[str, Any]:
    # OpenAI's SDK wants strings here even for an empty page.
    first, last = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}


def index_of(items: Sequence[Item], item_id: str, field: str | None = None) -> int:
    for index, item in enumerate(items):
        if item["id"] == item_id:
            return index
    raise NotFound("item", field)
