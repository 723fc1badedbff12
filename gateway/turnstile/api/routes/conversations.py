"""OpenAI's Conversations API."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from turnstile.api.inputs import decrypted
from turnstile.api.routes.dependencies import Owner, TheClaim, TheKeys, TheMediaFault, TheSessions
from turnstile.api.routes.new_items import (  # noqa: F401 - The first release had these names here.
    CallItem,
    CallOutputItem,
    Content,
    ImagePart,
    MessageItem,
    NewItem,
    ReasoningItem,
    TextPart,
)
from turnstile.api.routes.pages import Page, index_of, listing
from turnstile.api.routes.usable import check_usable
from turnstile.model import MediaFault, no_fault
from turnstile.sessions.entries import items_of
from turnstile.sessions.holders import held
from turnstile.sessions.items import Item, normalised
from turnstile.sessions.references import resolved
from turnstile.sessions.resent import originals
from turnstile.sessions.sealing import NO_KEYS, Keys
from turnstile.sessions.sessions import Sessions

router = APIRouter(prefix="/v1/conversations", tags=["conversations"])

_MAX_ITEMS = 100

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class NewConversation(BaseModel):
    items: Annotated[list[NewItem], Field(max_length=_MAX_ITEMS)] | None = None
    metadata: Metadata | None = None


class NewMetadata(BaseModel):
    metadata: Metadata | None


class NewItems(BaseModel):
    items: Annotated[list[NewItem], Field(min_length=1, max_length=_MAX_ITEMS)]


class Fork(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt `before` would otherwise copy everything.

    before: str | None = Field(default=None, description="The id of the first item to leave out.")
    metadata: Metadata | None = Field(
        default=None, description="By default, the original's metadata is copied."
    )


async def _items(conversation_id: str, sessions: Sessions, owner: str) -> list[Item]:
    await sessions.conversations.wait_for_kept_turn(owner, conversation_id)
    return items_of((await sessions.conversations.load(owner, conversation_id)).entries)


async def _prepared(
    given: Iterable[BaseModel],
    history: Sequence[Item],
    sessions: Sessions,
    owner: str,
    keys: Keys,
    fault: MediaFault,
) -> tuple[list[Item], list[Item]]:
    """Validate items for storing. Returns all of them, and those that `history` does not have yet."""
    items = [item.model_dump(by_alias=True, exclude_none=True) for item in given]
    items = decrypted(await resolved(items, "items", sessions, owner, history), "items", keys, owner)
    known = originals(items, history)
    listed = [original or normalised(item, "items") for item, original in zip(items, known, strict=True)]
    await check_usable(listed, fault)
    return listed, [item for item, original in zip(listed, known, strict=True) if not original]


@router.post("")
async def create_conversation(
    sessions: TheSessions,
    owner: Owner,
    body: NewConversation | None = None,
    claim: TheClaim = None,
    media_fault: TheMediaFault = no_fault,
    keys: TheKeys = NO_KEYS,
) -> Any:
    body = body or NewConversation()
    items, _ = await _prepared(body.items or (), (), sessions, owner, keys, media_fault)
    return (await sessions.conversations.create(owner, body.metadata or {}, items, claim)).public


@router.get("")
async def list_conversations(page: Page, sessions: TheSessions, owner: Owner) -> Any:
    """List the caller's conversations, ordered by the time of their creation."""
    heads = await sessions.conversations.page(
        owner, page.after, page.limit + 1, newest_first=page.order == "desc"
    )
    return listing([head.public for head in heads[: page.limit]], has_more=len(heads) > page.limit)


@router.get("/{conversation_id}")
async def retrieve_conversation(conversation_id: str, sessions: TheSessions, owner: Owner) -> Any:
    return (await sessions.conversations.head(owner, conversation_id)).public


@router.post("/{conversation_id}")
async def update_conversation(
    conversation_id: str, body: NewMetadata, sessions: TheSessions, owner: Owner
) -> Any:
    return (await sessions.conversations.update(owner, conversation_id, body.metadata or {})).public


@router.delete("/{conversation_id}")
async def delete_conversation(conversation_id: str, sessions: TheSessions, owner: Owner) -> Any:
    await sessions.conversations.delete(owner, conversation_id)
    return {"id": conversation_id, "object": "conversation.deleted", "deleted": True}


@router.post("/{conversation_id}/fork")
async def fork_conversation(
    conversation_id: str,
    sessions: TheSessions,
    owner: Owner,
    body: Fork | None = None,
    claim: TheClaim = None,
) -> Any:
    """Copy a conversation. With `before`, the copy holds only the items that precede that item."""
    body = body or Fork()
    return (
        await sessions.conversations.fork(owner, conversation_id, body.before, body.metadata, claim)
    ).public


@router.post("/{conversation_id}/items")
async def create_items(
    conversation_id: str,
    body: NewItems,
    sessions: TheSessions,
    owner: Owner,
    claim: TheClaim = None,
    media_fault: TheMediaFault = no_fault,
    keys: TheKeys = NO_KEYS,
) -> Any:
    history = await _items(conversation_id, sessions, owner)
    listed, new = await _prepared(body.items, history, sessions, owner, keys, media_fault)
    stored = {item["id"]: own for item, own in zip(new, held(new, conversation_id), strict=True)}
    added = listing([stored.get(item["id"], item) for item in listed])
    recorded = (claim, {"body": added}) if claim else None
    if stored or recorded:
        await sessions.conversations.add_items(owner, conversation_id, list(stored.values()), recorded)
    return added


@router.get("/{conversation_id}/items")
async def list_items(conversation_id: str, page: Page, sessions: TheSessions, owner: Owner) -> Any:
    return page.of(await _items(conversation_id, sessions, owner))


@router.get("/{conversation_id}/items/{item_id}")
async def retrieve_item(conversation_id: str, item_id: str, sessions: TheSessions, owner: Owner) -> Any:
    items = await _items(conversation_id, sessions, owner)
    return items[index_of(items, item_id)]


@router.delete("/{conversation_id}/items/{item_id}")
async def delete_item(conversation_id: str, item_id: str, sessions: TheSessions, owner: Owner) -> Any:
    return (await sessions.conversations.delete_item(owner, conversation_id, item_id)).public
