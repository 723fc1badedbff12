"""The items that a client may add to a conversation: its own input, and any item that this server returns."""

from typing import Annotated, Any, Literal

from openai.types import responses as sdk
from openai.types.responses.response_output_item import McpCall
from openai.types.responses.response_output_text import Logprob
from pydantic import BaseModel, BeforeValidator, Field

from turnstile.sessions.references import referred_to


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str
    annotations: list[dict[str, Any]] | None = None
    logprobs: list[Logprob] | None = None


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


Content = str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]
_Reply = str | list[Annotated[TextPart | ImagePart | sdk.ResponseOutputRefusal, Field(discriminator="type")]]


class _Item(BaseModel):
    id: Any = None
    """Serves only to recognise an item that is stored already."""
    status: Literal["in_progress", "completed", "incomplete"] | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Reply
    phase: Literal["commentary", "final_answer"] | None = None


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class _CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    name: str | None = None
    namespace: str | None = None
    output: Content


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[TextPart] = []
    content: list[TextPart] | None = None
    encrypted_content: str | None = None


class _SearchItem(_Item):
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"


class _SearchCallItem(_SearchItem):
    type: Literal["tool_search_call"]
    arguments: Any


class _SearchOutputItem(_SearchItem):
    type: Literal["tool_search_output"]
    tools: list[sdk.Tool]


class _ToolsItem(_Item):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: list[sdk.Tool]


class _Reference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _typed(item: object) -> object:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return {**item, "type": "item_reference" if referred_to(item) else "message"}


NewItem = Annotated[
    MessageItem
    | CallItem
    | _CustomCallItem
    | CallOutputItem
    | ReasoningItem
    | _SearchCallItem
    | _SearchOutputItem
    | _ToolsItem
    | sdk.ResponseFunctionWebSearch
    | sdk.ResponseCodeInterpreterToolCall
    | McpCall
    | _Reference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
