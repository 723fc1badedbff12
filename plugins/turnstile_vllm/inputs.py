"""Converting items to the forms that vLLM's Responses API reads correctly.

vLLM reads fewer forms than it writes, and fewer than we store.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from turnstile.errors import Refusal
from turnstile.history.messages import has_media, text_of
from turnstile.sessions.items import BUILT_IN_CALLS, RESULTS, Item, chat_content
from turnstile_vllm.releases import UNREAD_ITEMS


def refuse_unread(request: ResponsesRequest) -> None:
    """Refuse the item types that this vLLM ignores.

    vLLM's own check misses some of them, and their tools would be silently missing from the prompt.
    """
    for item in request.input if UNREAD_ITEMS and not isinstance(request.input, str) else ():
        if (kind := (vars(item) if isinstance(item, BaseModel) else item).get("type")) in UNREAD_ITEMS:
            raise Refusal(f"An item of type `{kind}`, sent or stored, needs vLLM 0.35 or later.", "input")


def items_in(request: ResponsesRequest) -> list[Item]:
    if isinstance(request.input, str):
        return [{"role": "user", "content": request.input}]
    return list(map(_as_item, request.input))


def as_input(items: Iterable[Item], *, harmony: bool) -> Any:
    """Convert items to the classes by which vLLM tells them apart. They have been validated already."""
    readable = [_readable(item, harmony) for item in items]
    return ResponsesRequest.input_item_parsing({"input": readable})["input"]  # type: ignore[operator]


def read_whole(resent: Iterable[Any], *, harmony: bool) -> list[Any]:
    """A request's own items, converted where vLLM would misread them, and without built-in calls.

    Nearly all need no conversion, and stay the same objects.
    """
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
    """Turn the iterators that pydantic has left into lists. In place, since they can be read only once."""
    item |= {name: list(value) for name, value in item.items() if isinstance(value, Iterator)}
    return item


def _readable(item: Item, harmony: bool) -> Item:
    """The item in a form that vLLM reads in full. Of a reply or a thought, it reads only the first `text`."""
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
            # vLLM passes these parts on unchanged, and Mistral's tokenizer accepts only a chat's types of
            # part.
            return {**item, "content": chat_content(content)}
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            result = {"content": chat_content(output)}
            as_text = harmony and not has_media([result])  # For gpt-oss, a result must be one string.
            return {**item, "output": text_of(result) if as_text else result["content"]}
    return item
