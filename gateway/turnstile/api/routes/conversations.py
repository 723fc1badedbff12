"""OpenAI's Conversations API."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, BeforeValidator, Field

from turnstile.api.routes.dependencies import Owner, TheClaim, TheMediaFault, TheSessions
from turnstile.api.routes.pages import Page, index_of, listing
from turnstile.api.routes.usable import check_usable
from turnstile.model import MediaFault, no_fault
from turnstile.sessions.entries import items_of
from turnstile.sessions.items import Item, normalised

router = APIRouter(prefix="/v1/conversations", tags=["conversations"])

_MAX_ITEMS = 100

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


Content = str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class _Item(BaseModel):
    status: Literal["in_progress", "completed", "incomplete"] | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[TextPart] = []
    content: list[TextPart] | None = None


def _typed(item: object) -> object:
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


NewItem = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class NewConversation(BaseModel):
    items: Annotated[list[NewItem], Field(max_length=_MAX_ITEMS)] | None = None
    metadata: Metadata | None = None


class NewMetadata(BaseModel):
    metadata: Metadata | None


class NewItems(BaseModel):
    items: Annotated[list[NewItem], Field(min_length=1, max_length=_MAX_ITEMS)]


async def _stored(given: Iterable[BaseModel], media_fault: MediaFault) -> list[Item]:
    items = [normalised(item.model_dump(), "items") for item in given]
    await check_usable(items, media_fault)
    return items


@router.post("")
async def create_conversation(
    sessions: TheSessions,
    owner: Owner,
    body: NewConversation | None = None,
    claim: TheClaim = None,
    media_fault: TheMediaFault = no_fault,
) -> Any:
    body = body or NewConversation()
    items = await _stored(body.items or (), media_fault)
    return (await sessions.conversations.create(owner, body.metadata or {}, items, claim)).public


@router.get("")
async def list_conversations(page: Page, sessions: TheSessions, owner: Owner) -> Any:
    """The caller's, by when they were created."""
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


@router.post("/{conversation_id}/items")
async def create_items(
    conversation_id: str,
    body: NewItems,
    sessions: TheSessions,
    owner: Owner,
    claim: TheClaim = None,
    media_fault: TheMediaFault = no_fault,
) -> Any:
    items = await _stored(body.items, media_fault)
    added = listing(items)
    recorded = (claim, {"body": added}) if claim else None
    await sessions.conversations.add_items(owner, conversation_id, items, recorded)
    return added


@router.get("/{conversation_id}/items")
async def list_items(conversation_id: str, page: Page, sessions: TheSessions, owner: Owner) -> Any:
    await sessions.conversations.wait_for_kept_turn(owner, conversation_id)
    conversation = await sessions.conversations.load(owner, conversation_id)
    return page.of(items_of(conversation.entries))


@router.get("/{conversation_id}/items/{item_id}")
async def retrieve_item(conversation_id: str, item_id: str, sessions: TheSessions, owner: Owner) -> Any:
    items = items_of((await sessions.conversations.load(owner, conversation_id)).entries)
    return items[index_of(items, item_id)]


@router.delete("/{conversation_id}/items/{item_id}")
async def delete_item(conversation_id: str, item_id: str, sessions: TheSessions, owner: Owner) -> Any:
    return (await sessions.conversations.delete_item(owner, conversation_id, item_id)).public
