"""Items, the form in which turns are stored: OpenAI's Responses items, to and from chat messages."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turnstile.errors import Refusal
from turnstile.history.messages import Message, is_text, parts_of, text_of
from turnstile.sessions.codec import new_id

Item = dict[str, Any]

CALLS = frozenset({"function_call", "custom_tool_call", "tool_search_call"})
"""The types of the calls that the client runs. It answers each with an item of a type in `RESULTS`."""
RESULTS = frozenset({"function_call_output", "custom_tool_call_output", "tool_search_output"})
BUILT_IN_CALLS = frozenset({"web_search_call", "code_interpreter_call", "mcp_call"})
DECLARING = frozenset({"additional_tools", "tool_search_output"})
"""The types of the items that give the model tools for the rest of the conversation."""

_NO_MESSAGE = BUILT_IN_CALLS | {"additional_tools"}
_WRITTEN = CALLS | BUILT_IN_CALLS | {"reasoning"}
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
}


def normalised(item: Mapping[str, Any], field: str) -> Item:
    """An input item as the API lists it, with its defaults filled in and a new id."""
    kind = item.get("type") or "message"
    if kind == "item_reference" or (kind == "message" and "role" not in item):
        raise Refusal("A stored item must be given in full, and not by reference.", field)
    full = {key: value for key, value in item.items() if value is not None}
    full |= {"type": kind, "id": new_id(_ID_PREFIXES.get(kind, "item"))}
    full.setdefault("status", "completed")
    if kind == "message":
        full["content"] = [_stored_part(part, item["role"]) for part in parts_of(item)]
    elif kind == "reasoning":
        full.setdefault("summary", [])
    return full


def as_stored(output: Item) -> Item:
    """An output item as it is stored.

    This leaves out the fields that add nothing to the reply, and that differ between a streamed response and
    one that is not streamed.
    """
    item = {
        name: value for name, value in output.items() if value is not None and name != "encrypted_content"
    }
    if item["type"] == "message":
        item["content"] = [
            _stored_part(part, "assistant") for part in parts_of(item) or parts_of({"content": ""})
        ]
    return {"status": "completed", **item}


def is_reply(item: Mapping[str, Any]) -> bool:
    """Whether the model wrote the item."""
    return item.get("role") == "assistant" or item.get("type") in _WRITTEN


def thoughts_for(items: Sequence[Item], index: int) -> Sequence[Item]:
    """The reasoning items just before `items[index]`, if that is a reply's text or call.

    Without that item, the reasoning would be an empty turn.
    """
    start = index
    while start and is_reply(items[index]) and items[start - 1]["type"] == "reasoning":
        start -= 1
    return () if items[index]["type"] == "reasoning" else items[start:index]


def function_name(call: Item) -> str:
    """The name by which the model knows the function, which includes any namespace."""
    return "__".join(filter(None, (call.get("namespace"), call.get("name"))))


def _is_text(part: Mapping[str, Any]) -> bool:
    """Reasoning parts count as text, because the Conversations API accepts them in any kind of item."""
    return is_text(part) or part.get("type") in ("reasoning_text", "summary_text")


def _stored_part(part: Mapping[str, Any], role: str) -> dict[str, Any]:
    if _is_text(part):
        if role == "assistant":
            given = {name: part[name] for name in ("annotations", "logprobs") if part.get(name)}
            return {"type": "output_text", "text": part["text"], "annotations": [], **given}
        return {"type": "input_text", "text": part["text"]}
    match part:
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail") or "auto"}
        case {"type": "input_image", "image_url": str()}:
            return {"detail": "auto", **part}
    return dict(part)  # Chat and Responses share no other kind of part, so store it unchanged.


def from_messages(messages: Iterable[Message]) -> list[Item]:
    items: list[Mapping[str, Any]] = []
    for message in messages:
        role = message.get("role")
        if role == "tool":
            parts = [_stored_part(part, role) for part in parts_of(message)]
            output = parts if isinstance(message.get("content"), list) else text_of(message)
            items.append(
                {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": output}
            )
            continue
        if role not in ("system", "developer", "user", "assistant"):
            raise Refusal(
                "Only system, developer, user, assistant and tool messages can be stored.", "messages"
            )
        # vLLM ignores `reasoning`, `refusal` and `tool_calls` on any other role.
        reply = message if role == "assistant" else {}
        content, calls = message.get("content") or reply.get("refusal"), reply.get("tool_calls") or ()
        if reasoning := reply.get("reasoning"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]})
        if content or not calls:
            items.append({"role": role, "content": content or "", "name": message.get("name")})
        for call in calls:
            if "function" not in call:
                raise Refusal("Only calls of functions can be stored.", "messages")
            function = {field: call["function"].get(field) for field in ("name", "arguments")}
            call_id = call.get("id") or ""  # A parser may stream a call without one.
            items.append({"type": "function_call", "call_id": call_id, **function})
    return [normalised(item, "messages") for item in items]


def to_messages(items: Iterable[Item]) -> list[dict[str, Any]]:
    """Items as chat messages. The reasoning, text and calls of one reply become one message again."""
    messages: list[dict[str, Any]] = []

    def reply(*unless_it_has: str) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) is not None for key in unless_it_has):
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for item in items:
        match item["type"]:
            case "message":
                message = {"role": item["role"], "content": chat_content(item["content"])}
                if "name" in item:
                    message["name"] = item["name"]
                if item["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
                    reply("content").update(message)
                else:
                    messages.append(message)
            case "reasoning":
                reply("content", "reasoning", "tool_calls")["reasoning"] = _reasoning(item)
            case "function_call" | "custom_tool_call":
                # Some templates print a call as JSON, so its keys must be in the order that vLLM gives them
                # in a resent call.
                function = {"arguments": _arguments(item), "name": function_name(item)}
                call = {"id": item["call_id"], "function": function, "type": "function"}
                reply().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                content = chat_content(item["output"])
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
            case other:
                raise Refusal(
                    f"The stored item {item['id']} is a {other}, which only the Responses API can read.",
                    "conversation",
                )
    return messages


def _reasoning(item: Item) -> Any:
    """The item's reasoning. A single part is returned as it is, because on chat it may be embeddings."""
    texts = [part["text"] for part in item.get("content") or item["summary"]]
    return texts[0] if len(texts) == 1 else "".join(texts)


def _arguments(call: Item) -> str:
    """vLLM shows a custom tool to the model as a function of one argument."""
    if call["type"] == "custom_tool_call":
        return json.dumps({"input": call["input"]}, ensure_ascii=False)
    return str(call["arguments"])


def chat_content(parts: str | Sequence[Mapping[str, Any]]) -> str | list[Mapping[str, Any]]:
    if isinstance(parts, str):
        return parts
    if len(parts) == 1 and _is_text(parts[0]):
        return str(parts[0]["text"])
    return [_chat_part(part) for part in parts]


def _chat_part(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part.get("type") == "input_image" and isinstance(part.get("image_url"), str):
        image = {"url": part["image_url"], "detail": part.get("detail") or "auto"}
        return {"type": "image_url", "image_url": image}
    return {"type": "text", "text": part["text"]} if _is_text(part) else part


def with_plain_text(item: Item) -> Item:
    """Turn a message with a single `input_text` part into one with a string, as a client would resend it.

    Turnstile no longer calls this. It stays because it was released.
    """
    match item:
        case {"type": "message", "content": [{"type": "input_text", "text": text}]}:
            return {**item, "content": text}
    return item


def for_a_prompt(items: Iterable[Item]) -> list[Item]:
    """The items that can be turned into messages of a prompt.

    vLLM reports calls of built-in tools, but cannot read them back, and the answer holds what they found. An
    `additional_tools` item is no message either: its tools are added to the request's.
    """
    return [item for item in items if item["type"] not in _NO_MESSAGE]


def joined(items: Iterable[Item]) -> list[Item]:
    """Merge each reply's text with its continuation, which is stored as a second item with the same id."""
    whole: list[Item] = []
    for item in items:
        if whole and whole[-1]["id"] == item["id"]:
            part = _stored_part({"text": text_of(whole[-1]) + text_of(item)}, "assistant")
            whole[-1] = {**item, "content": [part]}
        else:
            whole.append(item)
    return whole
