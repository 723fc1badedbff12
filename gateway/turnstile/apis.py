"""The APIs whose requests become turns, and how they differ: one row each.

Intake, options, errors and the OpenAPI page read the rows. To serve another API, add its row here and
its hooks in `turnstile_vllm.hooks`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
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
    """The routes that build a prompt only to count or show it."""

    @property
    def row(self) -> "Row":
        return _ROWS[self]


@dataclass(frozen=True, slots=True)
class Row:
    paths: Mapping[str, ErrorShape]
    budget: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    """vLLM's names for the token budget. Where a request has several, the first wins."""
    lacks: tuple[str, ...] = ()
    """The fields of ours that it cannot honour."""
    generates: bool = True
    is_chat: bool = True
    """Whether its prompt is rendered from messages."""
    has_beams: bool = False
    takes_notes: bool = True
    """Whether its replies reach `Turn.commit`, which `keep` and `sampled` depend on."""
    is_stored: bool = False
    """Whether its reply is an object that can be stored, chained from and run in the background."""
    native_truncation: bool = False
    """Whether vLLM has a `truncation` field of its own there."""
    parses_arguments: bool = False
    """Whether an unstreamed reply holds a tool call's arguments as an object, and not as their text."""
    adds_second_bos: bool = False
    """Whether vLLM adds a BOS to a prompt in which the template has written one."""


_ROWS = {
    Api.CHAT: Row({"/v1/chat/completions": "openai"}, has_beams=True),
    Api.BATCH: Row(
        {"/v1/chat/completions/batch": "openai"},
        lacks=("conversation", "on_disconnect", "truncation"),
        has_beams=True,
        takes_notes=False,
    ),
    Api.COMPLETIONS: Row(
        {"/v1/completions": "openai"},
        budget=("max_tokens",),
        lacks=("history", "conversation", "on_disconnect", "truncation"),
        is_chat=False,
        has_beams=True,
        takes_notes=False,
    ),
    Api.RESPONSES: Row(
        {"/v1/responses": "openai"},
        budget=("max_output_tokens",),
        is_stored=True,
        native_truncation=True,
        adds_second_bos=True,
    ),
    Api.MESSAGES: Row(
        {"/v1/messages": "anthropic"},
        budget=("max_tokens",),
        lacks=("conversation", "on_disconnect"),
        parses_arguments=True,
    ),
    Api.TOKENS: Row(
        {"/v1/messages/count_tokens": "anthropic", "/tokenize": "openai"},
        lacks=("conversation",),
        generates=False,
    ),
}

APIS = {path: api for api, row in _ROWS.items() for path in row.paths}


def error_shape(path: str) -> ErrorShape:
    """A route below an API's path, such as one that renders its requests, answers as that API does."""
    return next((api.row.paths[known] for known, api in APIS.items() if path.startswith(known)), "openai")
