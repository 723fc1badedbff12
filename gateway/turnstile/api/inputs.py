"""Completing the `input` of a Responses API request, before vLLM validates it."""

from typing import Any

from turnstile.api.counts import check_counts
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.inflight.turn import Turn
from turnstile.sessions.items import DECLARING
from turnstile.sessions.references import referred_to, resolved
from turnstile.sessions.sealing import Keys

_SEALED = "reasoning.encrypted_content"


async def fill_in(body: dict[str, Any], turn: Turn, gateway: Gateway) -> bool:
    """Resolve item references, decrypt reasoning, and add the stored items that declare tools.

    Returns whether the body was changed. A malformed `input` is left for vLLM to refuse.
    """
    storage, history = turn.options.storage, turn.session.history if turn.session else ()
    given = body.get("input", [] if storage.conversation or storage.previous_response_id else None)
    # vLLM collects the tools that items declare during validation, so stored declarations must be added now.
    declaring = [item for item in history if item["type"] in DECLARING]
    if isinstance(given, str) and declaring:
        given = [{"role": "user", "content": given}]
    if isinstance(given, list):
        if any(referred_to(item) is not None for item in given):
            if gateway.sessions is None:
                raise Refusal("An `item_reference` needs a store, and this server runs without one.", "input")
            given = await resolved(given, "input", gateway.sessions, turn.owner or "", history)
            check_counts({"input": given}, 1, gateway.settings)
        given = decrypted(given, "input", gateway.keys, turn.owner or "")
        turn.declare([item for item in given if _type_of(item) == "additional_tools"])
        turn.take_items([item for item in given if isinstance(item, dict)])
        given = [*declaring, *given]
    # Under `store: false`, reasoning is encrypted even if `include` does not ask for that. Vercel's AI SDK
    # needs `encrypted_content` from every model, but asks for it only from models that it knows by name.
    if storage.private or (isinstance(include := body.get("include"), list) and _SEALED in include):
        turn.seal_with(gateway.keys.seal_for(turn.owner or ""))
    if changed := given != body.get("input"):
        body["input"] = given
    return changed


def decrypted(items: list[Any], field: str, keys: Keys, owner: str) -> list[Any]:
    """The items, with each `encrypted_content` replaced by the reasoning that it holds.

    If an item also has plain `content`, that is used instead, because the client may have edited it.
    """
    clear = list(items)
    for index, item in enumerate(items):
        if _type_of(item) != "reasoning" or not isinstance(sealed := item.get("encrypted_content"), str):
            continue
        clear[index] = item = {**item, "encrypted_content": None}
        if sealed and not item.get("content"):
            if (thought := keys.opened(sealed, owner)) is None:
                raise Refusal(
                    f"`{field}[{index}]` has `encrypted_content` that this server did not make for you.",
                    field,
                    code="invalid_encrypted_content",
                )
            item["content"] = [{"type": "reasoning_text", "text": thought}]
    return clear


def _type_of(item: object) -> object:
    return item.get("type") if isinstance(item, dict) else None
