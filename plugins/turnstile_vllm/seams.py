"""Every private part of vLLM that we wrap or call. A start with one missing fails here, by name.

vLLM's contract with a plugin covers only routes and app state. Each line says what has no public way.
"""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from pkgutil import resolve_name
from typing import Any

from turnstile.errors import StartError

_CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
_ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
_OUTPUTS = "vllm.v1.engine.output_processor:OutputProcessor"

SEAMS: dict[str, tuple[str, ...]] = {
    # To see the parsed flags, and refuse those with which no endpoint plugin is ever loaded.
    "vllm.entrypoints.cli.serve:ServeSubcommand.validate": ("args",),
    # To tell the API processes that the engine has died, which only their parent sees.
    "vllm.entrypoints.cli.serve:wait_for_completion_or_failure": ("api_server_manager",),
    # To set an option on the listening socket.
    "vllm.entrypoints.launchers.launcher:create_server_socket": (),
    # To edit a transcript and its rendering, on every API at once.
    "vllm.renderers.base:BaseRenderer.render_messages_async": ("messages", "params"),
    "vllm.renderers.base:BaseRenderer.render_messages": ("messages", "params"),
    # To hand over ids in place of text, before the token budget is computed from them.
    "vllm.renderers.base:BaseRenderer.tokenize_prompt_async": ("prompt", "params"),
    # To add stop ids after the API's own caps, and to know when the engine has been sent a request.
    f"{_ENGINE}.add_request": ("request_id", "prompt", "params", "reasoning_parser_kwargs"),
    # To drain first: on SIGTERM vLLM stops the engine before any shutdown hook of the app runs.
    f"{_ENGINE}.shutdown": ("timeout",),
    # To ping the engine's loop, for which this is the cheapest round trip.
    f"{_ENGINE}.is_paused": (),
    # To end one choice of an unstreamed request, and still have it counted: `generate` sees neither.
    f"{_OUTPUTS}.add_request": ("request", "prompt", "parent_req", "request_index", "queue"),
    f"{_OUTPUTS}.process_outputs": ("engine_core_outputs", "engine_core_timestamp", "iteration_stats"),
    f"{_OUTPUTS}.abort_requests": ("request_ids", "internal"),
    f"{_OUTPUTS}.propagate_error": (),
    "vllm.v1.engine.core_client:AsyncMPClient.abort_requests_async": ("request_ids",),
    # To decode a token just as vLLM would.
    "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.decode_next": (),
    # To hide a stop from a reply that is built from its ids.
    "vllm.parser.harmony:HarmonyParser.process_chunk": ("token_ids",),
    "vllm.parser.harmony:HarmonyParser.flush": (),
    # To add a stored history after validation, and to see the reply as parsed for the client.
    f"{_CHAT}.create_chat_completion": ("request",),
    f"{_CHAT}.chat_completion_full_generator": ("request",),
    f"{_CHAT}.chat_completion_stream_generator_raw": ("request",),
    f"{_RESPONSES}.create_responses": ("request",),
    f"{_RESPONSES}.responses_full_generator": ("request",),
    f"{_RESPONSES}.responses_stream_generator": ("request",),
    # To write the middle of a plain stream more cheaply.
    f"{_CHAT}.chat_completion_stream_generator": ("request", "result_generator"),
    # To spare a stream's chunks a check that is meant for requests, and a slow copy.
    "vllm.entrypoints.serve.engine.protocol:OpenAIBaseModel.__log_extra_fields__": (),
    "vllm.v1.metrics.stats:RequestStateStats": (),
    # To convert between items and messages just as vLLM does.
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest.input_item_parsing": (),
    "vllm.entrypoints.openai.responses.utils:construct_chat_messages_with_tool_call": (),
}


def check_seams() -> None:
    for name, parameters in SEAMS.items():
        try:
            found = inspect.signature(resolve_name(name)).parameters
        except (ImportError, AttributeError, TypeError):
            raise StartError(f"This vLLM has no {name}, which Turnstile hooks into.") from None
        if missing := [parameter for parameter in parameters if parameter not in found]:
            raise StartError(f"In this vLLM, {name} takes no `{missing[0]}`, which Turnstile needs.")


def require(owner: object, *attributes: str) -> None:
    """For the parts that exist only on an instance."""
    for attribute in attributes:
        if not hasattr(owner, attribute):
            raise StartError(
                f"In this vLLM, {type(owner).__name__} has no {attribute}, which Turnstile needs."
            )


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function of `owner` by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, update_wrapper(wrapped, original))
