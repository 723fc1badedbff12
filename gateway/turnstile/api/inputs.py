"""Filling in the `input` of a request for a response, before vLLM validates it."""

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
    """Returns whether it has changed the body. What is malformed is left for vLLM to refuse."""
    storage, history = turn.options.storage, turn.session.history if turn.session else ()
    given = body.get("input", [] if storage.conversation or storage.previous_response_id else None)
    # vLLM takes up the tools that items declare while it validates, so the stored ones must be there by then.
    declaring = [item for item in history if item["type"] in DECLARING]
    if isinstance(given, str) and declaring:
        given = [{"role": "user", "content": given}]
    if isinstance(given, list):
        if any(referred_to(item) is not None for item in given):
            if gateway.sessions is None:
                raise Refusal("An `item_reference` needs a store, and this server runs without one.", "input")
            given = await resolved(given, "input", gateway.sessions, turn.owner or "", history)
            check_counts({"input": given}, 1, gateway.settings)
        given = opened(given, "input", gateway.keys, turn.owner or "")
        turn.declare([item for item in given if _type_of(item) == "additional_tools"])
        turn.take_items([item for item in given if isinstance(item, dict)])
        given = [*declaring, *given]
    # Vercel's AI SDK asks for it only from a model that it knows by name, and needs it from any.
    if storage.private or (isinstance(include := body.get("include"), list) and _SEALED in include):
        turn.seal_with(gateway.keys.seal_for(turn.owner or ""))
    if changed := given != body.get("input"):
        body["input"] = given
    return changed


def opened(items: list[Any], field: str, keys: Keys, owner: str) -> list[Any]:
    """With each sealed thought in the clear. If it comes with its text, which may be an edit, that counts."""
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
