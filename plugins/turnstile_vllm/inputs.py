"""Items, in the forms that vLLM's Responses API reads. It reads fewer than it and we can write."""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from turnstile.errors import Refusal
from turnstile.history.messages import has_media, text_of
from turnstile.sessions.items import BUILT_IN_CALLS, RESULTS, Item, chat_content
from turnstile_vllm.releases import UNREAD_ITEMS


def refuse_unread(request: ResponsesRequest) -> None:
    """Some of these never reach vLLM's own refusal, and their tools would be missing from the prompt."""
    for item in request.input if UNREAD_ITEMS and not isinstance(request.input, str) else ():
        if (kind := (vars(item) if isinstance(item, BaseModel) else item).get("type")) in UNREAD_ITEMS:
            raise Refusal(f"An item of type `{kind}`, sent or stored, needs vLLM 0.35 or later.", "input")


def items_in(request: ResponsesRequest) -> list[Item]:
    if isinstance(request.input, str):
        return [{"role": "user", "content": request.input}]
    return list(map(_as_item, request.input))


def as_input(items: Iterable[Item], *, harmony: bool) -> Any:
    """These were validated on the way in, and need only the types that vLLM tells them apart by."""
    readable = [_readable(item, harmony) for item in items]
    return ResponsesRequest.input_item_parsing({"input": readable})["input"]  # type: ignore[operator]


def read_whole(resent: Iterable[Any], *, harmony: bool) -> list[Any]:
    """A request's own items. Those that vLLM reads rightly, which is nearly all, stay the same objects."""
    items: list[Any] = []
    for item in resent:
        fields = vars(item) if isinstance(item, BaseModel) else _with_lists(item)
        if fields.get("type") not in BUILT_IN_CALLS:
            items += as_input([_as_item(item)], harmony=harmony) if _is_misread(fields, harmony) else [item]
    return items


def _is_misread(fields: Item, harmony: bool) -> bool:
    if fields.get("type") in RESULTS:
        return harmony and isinstance(fields.get("output"), list)
    parts = fields.get("content") or fields.get("summary")
    if not (isinstance(parts, list) and parts):
        return False
    if fields.get("role") == "assistant" or fields.get("type") == "reasoning":
        return len(parts) > 1 or getattr(parts[0], "type", None) == "refusal"
    return False


def _as_item(item: Any) -> Item:
    return item.model_dump(mode="json", by_alias=True) if isinstance(item, BaseModel) else _with_lists(item)


def _with_lists(item: Item) -> Item:
    """In place, because pydantic has left some of its lists as iterators, which can be read only once."""
    item |= {name: list(value) for name, value in item.items() if isinstance(value, Iterator)}
    return item


def _readable(item: Item, harmony: bool) -> Item:
    """Of a reply or a thought, vLLM reads only the `text` of the first part."""
    match item:
        case {"role": "assistant", "content": []}:
            return {**item, "content": ""}
        case {"role": "assistant", "content": list(parts)} if any("text" not in part for part in parts):
            texts = (part.get("text") or part.get("refusal") or part.get("thinking") for part in parts)
            return {**item, "content": "\n".join(filter(None, texts))}
        case {"role": "assistant", "content": [_, _, *_]}:
            return {**item, "content": [{"type": "output_text", "text": text_of(item)}]}
        case {"type": "reasoning"} if (
            not harmony and len(parts := item.get("content") or item["summary"]) > 1
        ):
            thought = "".join(part["text"] for part in parts)
            return {**item, "content": [{"type": "reasoning_text", "text": thought}]}
        case {"type": "message", "role": role, "content": content} if role != "assistant":
            # vLLM hands these parts on as they are, and Mistral's tokenizer knows only those of a chat.
            return {**item, "content": chat_content(content)}
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            result = {"content": chat_content(output)}
            as_text = harmony and not has_media([result])  # For gpt-oss, a result must be one string.
            return {**item, "output": text_of(result) if as_text else result["content"]}
    return item
