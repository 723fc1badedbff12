"""Checking that the model can take an item's media, before the item is stored."""

from typing import Any

from vllm.config import ModelConfig
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.renderers.chat_utils import parse_chat_messages_async

from turnstile.history.messages import has_media, parts_of
from turnstile.sessions.items import Item, to_messages


async def media_fault(config: ModelConfig, item: Item) -> str | None:
    """Why the model could never take this item's media, or None if there is no such reason."""
    if item["type"] not in ("message", "function_call_output"):
        return None
    (message,) = to_messages([item])
    if not has_media([message]):
        return None
    question: Any = {"role": "user", "content": list(map(_unfetched, parts_of(message)))}
    loading = config.multimodal_config.media_io_kwargs if config.multimodal_config else None
    try:
        await parse_chat_messages_async([question], config, "openai", loading)
    except Exception as error:  # Each decoder has errors of its own.
        return create_error_response(error).error.message
    return None


def _unfetched(part: Any) -> Any:
    """Replace an image's link with an id, so that vLLM assumes it is cached and does not fetch it.

    A link that fails now may work by the time it is needed.
    """
    match part:
        case {"image_url": {"url": str(url)}} if not url.lower().startswith("data:"):
            return {"type": "image_url", "image_url": None, "uuid": url}
    return part
