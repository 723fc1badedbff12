"""The APIs whose requests become turns, and how they differ: one row each.

Intake, options, errors and the OpenAPI page read the rows. To serve another API, add its row here and
its hooks in `turnstile_vllm.hooks`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

ErrorShape = Literal["openai", "anthropic"]


class Api(StrEnum):
    CHAT = "chat.completions"
    BATCH = "chat.completions.batch"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"
    TOKENS = "tokens"
    COUNT_TOKENS = "messages.count_tokens"
    INPUT_TOKENS = "responses.input_tokens"
    CHAT_RENDER = "chat.completions.render"
    RESPONSES_RENDER = "responses.render"
    MESSAGES_RENDER = "messages.render"

    @property
    def row(self) -> "Row":
        return _ROWS[self]


@dataclass(frozen=True, slots=True)
class Row:
    """The properties of one API. In the comments below, "it" is that API."""

    paths: Mapping[str, ErrorShape]
    """Its routes, each with the format of its errors."""
    budget: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    """vLLM's names for the token budget. Where a request has several, the first wins."""
    lacks: tuple[str, ...] = ()
    """Turnstile's request fields that it does not support."""
    generates: bool = True
    """Whether it generates a reply. If not, it only builds the prompt, and locks and stores nothing."""
    renders: bool = False
    """Whether it returns a request for an engine. The caller's stops must then stay in the body."""
    has_own_limit: bool = False
    """Whether vLLM limits its prompt by `--max-tokenize-tokens`, and not by the context."""
    is_chat: bool = True
    """Whether its prompt is rendered from messages."""
    has_beams: bool = False
    """Whether vLLM offers beam search on it."""
    takes_notes: bool = True
    """Whether its replies reach `Turn.commit`, which `keep` and `sampled` depend on."""
    is_stored: bool = False
    """Whether its reply is an object that can be stored, chained from and run in the background."""
    takes_items: bool = False
    """Whether its requests have `input`, a list of items, in place of messages."""
    native_truncation: bool = False
    """Whether vLLM has a `truncation` field of its own on it."""
    parses_arguments: bool = False
    """Whether an unstreamed reply holds a tool call's arguments as an object, and not as their text."""
    adds_second_bos: bool = False
    """Whether vLLM adds a BOS to a prompt in which the template has written one."""
    takes_prefill: bool = False
    """Whether a last assistant message is continued, though the request does not ask for that."""

    @property
    def must_fit(self) -> bool:
        """Whether a prompt that leaves no room for a reply is refused. Counting such a prompt is allowed."""
        return self.generates or self.renders


_ROWS = {
    Api.CHAT: Row({"/v1/chat/completions": "openai"}, has_beams=True),
    Api.BATCH: Row(
        {"/v1/chat/completions/batch": "openai"},
        lacks=("conversation", "on_disconnect", "truncation", "loop_in_reasoning"),
        has_beams=True,
        takes_notes=False,
    ),
    Api.COMPLETIONS: Row(
        {"/v1/completions": "openai"},
        budget=("max_tokens",),
        lacks=("history", "conversation", "on_disconnect", "truncation", "loop_in_reasoning"),
        is_chat=False,
        has_beams=True,
        takes_notes=False,
    ),
    Api.RESPONSES: Row(
        {"/v1/responses": "openai"},
        budget=("max_output_tokens",),
        is_stored=True,
        takes_items=True,
        native_truncation=True,
        adds_second_bos=True,
    ),
    Api.MESSAGES: Row(
        {"/v1/messages": "anthropic"},
        budget=("max_tokens",),
        lacks=("conversation", "on_disconnect"),
        parses_arguments=True,
        takes_prefill=True,
    ),
    Api.TOKENS: Row(
        {"/tokenize": "openai"},
        lacks=("conversation",),
        generates=False,
        has_own_limit=True,
    ),
}


def _prompt_only(api: Api, name: str, *, has_own_limit: bool = False) -> Row:
    """The row of the route `name` below `api`, which takes the same requests but only builds the prompt."""
    paths = {f"{path}/{name}": shape for path, shape in api.row.paths.items()}
    return replace(
        api.row, paths=paths, generates=False, renders=name == "render", has_own_limit=has_own_limit
    )


_ROWS |= {
    Api.COUNT_TOKENS: _prompt_only(Api.MESSAGES, "count_tokens", has_own_limit=True),
    Api.INPUT_TOKENS: _prompt_only(Api.RESPONSES, "input_tokens"),
    Api.CHAT_RENDER: _prompt_only(Api.CHAT, "render"),
    Api.RESPONSES_RENDER: _prompt_only(Api.RESPONSES, "render"),
    Api.MESSAGES_RENDER: _prompt_only(Api.MESSAGES, "render"),
}

APIS = {path: api for api, row in _ROWS.items() for path in row.paths}


def error_shape(path: str) -> ErrorShape:
    """The format of a route's errors. A route below an API's path uses the format of that API."""
    return next((api.row.paths[known] for known, api in APIS.items() if path.startswith(known)), "openai")
