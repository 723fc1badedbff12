"""Stored items, in the forms that vLLM's Responses API reads. It reads fewer than it and we can write."""

from collections.abc import Iterable
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from turnstile.history.messages import has_media, text_of
from turnstile.sessions.items import Item, chat_content


def as_input(items: Iterable[Item], *, harmony: bool) -> Any:
    """Stored items were validated on the way in, and need only the types that vLLM tells them apart by."""
    readable = [_readable(item, harmony) for item in items]
    return ResponsesRequest.input_item_parsing({"input": readable})["input"]  # type: ignore[operator]


def _readable(item: Item, harmony: bool) -> Item:
    match item:
        case {"role": "assistant", "content": [{"type": "refusal" | "thinking"}, *_] as parts}:
            # Of a reply, vLLM reads only the `text` of the first part, and this one has none.
            texts = (part.get("text") or part.get("refusal") or part.get("thinking") for part in parts)
            return {**item, "content": "\n".join(filter(None, texts))}
        case {"type": "message", "role": role, "content": content} if role != "assistant":
            # vLLM hands these parts on as they are, and Mistral's tokenizer knows only those of a chat.
            return {**item, "content": chat_content(content)}
        case {"type": "function_call_output", "output": output}:
            result = {"content": chat_content(output)}
            as_text = harmony and not has_media([result])  # For gpt-oss, a result must be one string.
            return {**item, "output": text_of(result) if as_text else result["content"]}
    return item
