"""The attributes that the plugins use on values for which mypy has no type, by the class that has them.

`vllm_names` cannot find these owners itself, so it fails unless every such attribute is listed here.
"""

_ENTRYPOINTS = "vllm.entrypoints"
_BASE = f"{_ENTRYPOINTS}.generate.base.protocol"
_CHAT = f"{_ENTRYPOINTS}.openai.chat_completion.protocol"
_COMPLETIONS = f"{_ENTRYPOINTS}.openai.completion.serving"
_RESPONSES = f"{_ENTRYPOINTS}.openai.responses"

UNTYPED = {
    # The parsed flags
    f"{_ENTRYPOINTS}.common.cli_args:FrontendArgs": "api_key chat_template sse_keep_alive_interval",
    f"{_ENTRYPOINTS}.common.cli_args:validate_grpc_port_arg": "grpc",
    f"{_ENTRYPOINTS}.cli.serve:ServeSubcommand.cmd": "headless",
    "vllm.engine.arg_utils:AsyncEngineArgs": "model served_model_name shutdown_timeout",
    # The app's state
    f"{_ENTRYPOINTS}.launchers.api_server.app_state:init_app_state": "args online_renderer",
    f"{_ENTRYPOINTS}.launchers.launcher:serve_http": "server",
    f"{_ENTRYPOINTS}.generate.api_router:init_generate_state": (
        "anthropic_serving_messages openai_serving_chat openai_serving_responses"
    ),
    f"{_ENTRYPOINTS}.scale_out.factories:init_render_state": "serving_render",
    # Requests
    f"{_BASE}:RequestResponseMetadata": "request_id",
    f"{_CHAT}:ChatCompletionRequest": (
        "build_chat_params continue_final_message include_reasoning kv_transfer_params tools "
        "truncate_prompt_tokens"
    ),
    f"{_RESPONSES}.protocol:ResponsesRequest": "build_chat_params include_reasoning kv_transfer_params tools",
    f"{_ENTRYPOINTS}.anthropic.protocol:AnthropicMessagesRequest": "output_config",
    f"{_ENTRYPOINTS}.anthropic.protocol:AnthropicOutputConfig": "format",
    "vllm.renderers:ChatParams": "with_defaults",
    # Replies
    f"{_BASE}:DeltaMessage": "content reasoning tool_calls",
    f"{_BASE}:DeltaToolCall": "function id index",
    f"{_BASE}:DeltaFunctionCall": "arguments name",
    f"{_BASE}:FunctionCall": "arguments name",
    f"{_CHAT}:ChatCompletionResponseChoice": "finish_reason index message",
    f"{_CHAT}:ChatCompletionStreamResponse": "choices",
    f"{_RESPONSES}.protocol:ResponsesResponse": "background previous_response_id status",
    f"{_RESPONSES}.protocol:ResponseCompletedEvent": "response sequence_number type",
    f"{_RESPONSES}.context:HarmonyContext": "request",
    f"{_RESPONSES}.context:ParsableContext": "request response_messages",
    f"{_RESPONSES}.serving:OpenAIServingResponses": "tool_server",
    "vllm.parser.abstract_parser:Parser": "parse_delta",
    "vllm.tokenizers:TokenizerLike": "decode encode eos_token_id is_fast max_chars_per_token truncation_side",
    "vllm.v1.core.kv_cache_utils:hash_block_tokens": "NONE_HASH",
    # The engine's client
    "vllm.v1.engine.core_client:AsyncMPClient": (
        "_call_utility_async abort_requests_async add_request_async client_count client_index core_engines"
    ),
}

SPELLED = {
    f"{_ENTRYPOINTS}.cli.serve:ServeSubcommand.cmd": "api_server_count",
    f"{_COMPLETIONS}:OpenAIServingCompletion._create_completion": "request_metadata",
    "vllm.v1.engine.core:EngineCore": "is_sleeping",
}
"""Names that appear in the plugin's source only as strings."""

NOT_VLLMS = {
    "Python's containers": "endswith get items pop startswith",
    "Python's other objects": "__code__ __name__ __ne__ __next__ __path__ cancel co_names done result",
    "OpenAI's SDK": "encrypted_content item item_id text",
    "pydantic": "model_copy model_dump model_dump_json model_fields_set",
    "FastAPI and uvicorn": "config include_router state timeout_graceful_shutdown",
    "transformers": "added_tokens_decoder bos_token lstrip normalized single_word",
    "torch": "all isneginf masked_fill_",
    "Turnstile": (
        "conversation count_input_tokens dropped_steps dropped_turns forced history_fallback loop_closed "
        "shutdown_timeout_is_ours store turnstile"
    ),
}
