"""Every name of vLLM's that the plugins use. `make names` writes this file for the start-up check.

A line has a module, a class or a function, and then the names that we use of it. Those of a function are
attributes that it reads or sets on another object. A call has its arguments: `_` for one given by position,
and `*` for any number that are passed on.
"""

# ruff: noqa: E501

SERVER = """
vllm envs
vllm.config ModelConfig
vllm.config.aux_output:AuxOutputConfig enable_return_routed_experts
vllm.config.multimodal:MultiModalConfig media_io_kwargs mm_processor_cache_type
vllm.config.parallel:ParallelConfig enable_elastic_ep enable_fault_tolerance
vllm.config.reasoning:ReasoningConfig natural_reasoning_end_token_ids reasoning_start_token_ids
vllm.config.structured_outputs:StructuredOutputsConfig enable_in_reasoning
vllm.config.vllm:VllmConfig aux_output_config kv_transfer_config model_config parallel_config reasoning_config structured_outputs_config
vllm.config:ModelConfig enable_prompt_embeds get_vocab_size() hf_config hf_text_config logits_processors max_model_len multimodal_config return_sampling_mask try_get_generation_config()
vllm.engine.arg_utils:AsyncEngineArgs model served_model_name shutdown_timeout
vllm.entrypoints.anthropic.protocol AnthropicMessagesResponse
vllm.entrypoints.anthropic.protocol:AnthropicMessagesRequest output_config
vllm.entrypoints.anthropic.protocol:AnthropicMessagesResponse model_construct
vllm.entrypoints.anthropic.protocol:AnthropicOutputConfig format
vllm.entrypoints.cli.serve:ServeSubcommand.cmd api_server_count headless
vllm.entrypoints.common.cli_args:FrontendArgs api_key chat_template sse_keep_alive_interval
vllm.entrypoints.common.cli_args:validate_grpc_port_arg grpc
vllm.entrypoints.generate.api_router:init_generate_state anthropic_serving_messages openai_serving_chat openai_serving_responses
vllm.entrypoints.generate.base.protocol DeltaMessage() DeltaMessage(*) DeltaToolCall
vllm.entrypoints.generate.base.protocol:DeltaFunctionCall arguments name
vllm.entrypoints.generate.base.protocol:DeltaMessage content reasoning tool_calls
vllm.entrypoints.generate.base.protocol:DeltaToolCall function id index model_copy
vllm.entrypoints.generate.base.protocol:FunctionCall arguments name
vllm.entrypoints.generate.base.protocol:RequestResponseMetadata request_id
vllm.entrypoints.generate.base.protocol:StreamOptions include_usage
vllm.entrypoints.generate.base.protocol:ToolCall function
vllm.entrypoints.launchers.api_server.app_state:init_app_state args online_renderer
vllm.entrypoints.launchers.launcher:serve_http server
vllm.entrypoints.mcp.tool_server ToolServer
vllm.entrypoints.mcp.tool_server:ToolServer has_tool(_)
vllm.entrypoints.openai.chat_completion.protocol ChatCompletionRequest ChatCompletionResponse ChatCompletionResponseStreamChoice ChatCompletionStreamResponse
vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionLogProbs content
vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest add_generation_prompt build_chat_params continue_final_message echo include_reasoning kv_transfer_params messages stream_options tools truncate_prompt_tokens
vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionResponse choices model_dump
vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionResponseChoice finish_reason index message
vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionResponseStreamChoice delta finish_reason index logprobs token_ids
vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionStreamResponse choices
vllm.entrypoints.openai.chat_completion.protocol:ChatMessage model_dump tool_calls
vllm.entrypoints.openai.chat_completion.serving OpenAIServingChat
vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat _get_data_parallel_rank(_)
vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion._create_completion request_metadata
vllm.entrypoints.openai.parser.harmony_utils auto_drop_analysis_messages(_) get_encoding() get_streamable_parser_for_assistant()
vllm.entrypoints.openai.responses.context:HarmonyContext request
vllm.entrypoints.openai.responses.context:ParsableContext request response_messages
vllm.entrypoints.openai.responses.protocol ResponseIncompleteEvent(type,sequence_number,response) ResponsesRequest ResponsesResponse
vllm.entrypoints.openai.responses.protocol:ResponseCompletedEvent response sequence_number type
vllm.entrypoints.openai.responses.protocol:ResponseIncompleteEvent response sequence_number type
vllm.entrypoints.openai.responses.protocol:ResponsesRequest background build_chat_params include_reasoning input input_item_parsing kv_transfer_params previous_response_id request_id store stream tools
vllm.entrypoints.openai.responses.protocol:ResponsesResponse background incomplete_details model_construct output previous_response_id status
vllm.entrypoints.openai.responses.serving OpenAIServingResponses
vllm.entrypoints.openai.responses.serving:OpenAIServingResponses _check_model(_) model_config online_renderer tool_server
vllm.entrypoints.openai.responses.utils construct_chat_messages_with_tool_call(_) should_continue_final_message(_)
vllm.entrypoints.scale_out.factories:init_render_state serving_render
vllm.entrypoints.serve.elastic_ep.middleware ScalingMiddleware get_elastic_ep_rank_retired() get_scaling_elastic_ep()
vllm.entrypoints.serve.elastic_ep.middleware:ScalingMiddleware app
vllm.entrypoints.serve.engine.protocol ErrorResponse
vllm.entrypoints.serve.engine.protocol:ErrorInfo code message param
vllm.entrypoints.serve.engine.protocol:ErrorResponse error model_dump model_validate
vllm.entrypoints.serve.exception_handling.error_response create_error_response(_)
vllm.entrypoints.serve.utils.api_utils validate_json_request
vllm.envs VLLM_API_KEY VLLM_MAX_STOP_TOKEN_IDS
vllm.exceptions ChatTemplateResolutionError
vllm.outputs:RequestError code
vllm.parser.abstract_parser Parser
vllm.parser.abstract_parser:Parser count_reasoning_tokens(_) model_tokenizer parse(_,_,_,_) parse_delta(_,_,_,_,finished) reasoning_parser reasoning_parser_cls set_prompt_token_ids(_) tool_parser_cls
vllm.parser.harmony ChunkResult HarmonyParser Segment(_,_,_)
vllm.parser.harmony:ChunkResult reasoning_token_count segments
vllm.parser.harmony:HarmonyParser process_chunk(_)
vllm.parser.harmony:Segment _replace(delta) channel completed_message delta recipient token_index
vllm.platforms current_platform
vllm.platforms.interface:Platform is_unspecified()
vllm.reasoning ReasoningParser
vllm.reasoning:ReasoningParser adjust_initial_state_from_prompt(_) engine_based_streaming extract_reasoning_streaming(_,_,_,_,_,_) has_engine_confirmed_reasoning_end() is_reasoning_end(_) is_reasoning_end_streaming(_,_) model_tokenizer reasoning_end_str reasoning_start_str set_prompt_token_ids(_)
vllm.renderers BaseRenderer ChatParams(_,_,_) TokenizeParams(max_total_tokens,add_special_tokens)
vllm.renderers.chat_utils parse_chat_messages_async(_,_,_,_)
vllm.renderers.inputs.preprocess extract_prompt_len(_,_)
vllm.renderers.online_renderer OnlineRenderer
vllm.renderers.online_renderer:OnlineRenderer chat_template chat_template_content_format default_chat_template_kwargs effective_chat_template_kwargs(_) model_config parser(_,_,model_config,chat_template_kwargs) reasoning_effort_map render_responses(_,tool_server,skip_mm_cache) renderer use_harmony
vllm.renderers.online_renderer:ResponsesRenderResult engine_input
vllm.renderers:BaseRenderer _executor get_tokenizer() model_config render_messages render_messages_async tokenize_prompt_async tokenizer
vllm.renderers:ChatParams chat_template chat_template_kwargs with_defaults
vllm.renderers:TokenizeParams add_special_tokens do_lower_case max_total_tokens max_truncation_tokens return_token_offsets truncate_prompt_tokens truncation_side
vllm.sampling_params SamplingParams
vllm.sampling_params:SamplingParams _all_stop_token_ids all_stop_token_ids clone() extra_args ignore_eos include_stop_str_in_output logprobs max_tokens min_tokens n num_logprobs prompt_logprob_start prompt_logprob_token_ids prompt_logprobs repetition_detection skip_reading_prefix_cache skip_special_tokens stop stop_token_ids structured_outputs thinking_token_budget trace_decode_token_ids
vllm.tokenizers TokenizerLike
vllm.tokenizers.mistral:MistralTokenizer version
vllm.tokenizers:TokenizerLike decode(_,skip_special_tokens) encode(_,add_special_tokens) eos_token_id is_fast max_chars_per_token truncation_side
vllm.tool_parsers.abstract_tool_parser:ToolParser engine_based_streaming
vllm.tracing SpanAttributes SpanKind extract_trace_context(_) extract_trace_headers(_) instrument_manual(span_name,start_time,attributes,context,kind)
vllm.tracing:SpanAttributes GEN_AI_LATENCY_TIME_IN_MODEL_DECODE GEN_AI_LATENCY_TIME_IN_MODEL_INFERENCE GEN_AI_LATENCY_TIME_IN_MODEL_PREFILL GEN_AI_LATENCY_TIME_IN_QUEUE GEN_AI_LATENCY_TIME_TO_FIRST_TOKEN GEN_AI_REQUEST_ID
vllm.utils.argparse_utils FlexibleArgumentParser
vllm.utils.argparse_utils:FlexibleArgumentParser load_config_file(_)
vllm.utils.async_utils make_async(_,_)
vllm.utils.mistral is_mistral_tokenizer(_)
vllm.v1.engine EngineCoreEventType EngineCoreOutput(_,_) EngineCoreOutput(_,_,trace_headers) EngineCoreRequest FinishReason
vllm.v1.engine.async_llm AsyncLLM
vllm.v1.engine.async_llm:AsyncLLM collect_stats engine_core errored get_supported_tasks() log_stats logger_manager model_config notify_kv_transfer_request_rejected(_,_,data_parallel_rank) output_processor renderer vllm_config
vllm.v1.engine.core:EngineCore is_sleeping
vllm.v1.engine.core_client AsyncMPClient
vllm.v1.engine.core_client:AsyncMPClient _call_utility_async abort_requests_async add_request_async client_count client_index core_engines
vllm.v1.engine.detokenizer BaseIncrementalDetokenizer FastIncrementalDetokenizer IncrementalDetokenizer
vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer decode_next token_ids
vllm.v1.engine.detokenizer:FastIncrementalDetokenizer decode_next
vllm.v1.engine.detokenizer:IncrementalDetokenizer get_next_output_text
vllm.v1.engine.exceptions EngineDeadError()
vllm.v1.engine.logprobs:LogprobsProcessor cumulative_logprob logprobs num_logprobs
vllm.v1.engine.output_processor OutputProcessor OutputProcessorOutput RequestState
vllm.v1.engine.output_processor:OutputProcessor abort_requests(_,internal) do_tracing(_,_,_) has_unfinished_requests() process_outputs(_,_,_) propagate_error(_) request_states tracing_enabled
vllm.v1.engine.output_processor:OutputProcessorOutput reqs_to_abort
vllm.v1.engine.output_processor:RequestOutputCollector request_id
vllm.v1.engine.output_processor:RequestState detokenizer logprobs_processor queue request_index stats
vllm.v1.engine:EngineCoreEvent type
vllm.v1.engine:EngineCoreEventType QUEUED
vllm.v1.engine:EngineCoreOutput error events finish_reason finished mm_cache_miss_hashes new_logprobs new_sampling_mask new_token_ids prefill_stats request_id routed_experts stop_reason
vllm.v1.engine:EngineCoreRequest data_parallel_rank mm_features prompt_embeds prompt_token_ids reasoning_ended reasoning_parser_kwargs request_id sampling_params
vllm.v1.engine:FinishReason ABORT ERROR LENGTH REPETITION STOP
vllm.v1.metrics.loggers:StatLoggerManager record(_,_,engine_idx)
vllm.v1.metrics.stats IterationStats() RequestStateStats
vllm.v1.metrics.stats:IterationStats inter_token_latencies_iter iteration_timestamp time_to_first_tokens_iter
vllm.v1.metrics.stats:PrefillStats num_cached_tokens num_prompt_tokens
vllm.v1.metrics.stats:RequestStateStats last_token_ts num_generation_tokens queued_ts scheduled_ts
vllm.v1.outputs LogprobsLists(_,_,_)
vllm.v1.outputs:LogprobsLists logprob_token_ids logprobs sampled_token_ranks slice_request(_,_)
vllm.v1.outputs:SamplingMaskLists slice_request(_,_)
vllm.v1.utils APIServerProcessManager
vllm.v1.utils:APIServerProcessManager processes
"""

CPU = """
vllm envs platforms
vllm.config CompilationMode VllmConfig
vllm.config.cache:CacheConfig block_size cache_dtype gpu_memory_utilization kv_cache_memory_bytes user_specified_block_size
vllm.config.compilation:CompilationConfig cudagraph_capture_sizes custom_ops ir_enable_torch_wrap mode
vllm.config.kernel:KernelConfig enable_jit_warmup
vllm.config.model:ModelConfig dtype get_head_size() get_total_num_hidden_layers() get_total_num_kv_heads() is_attention_free is_encoder_decoder is_hybrid is_moe max_model_len quantization use_mla uses_mrope
vllm.config.parallel:ParallelConfig data_parallel_index worker_cls world_size
vllm.config.scheduler:SchedulerConfig async_scheduling
vllm.config:CompilationMode DYNAMO_TRACE_ONCE NONE VLLM_COMPILE
vllm.config:VllmConfig cache_config compilation_config kernel_config model_config parallel_config scheduler_config
vllm.envs VLLM_CPU_KVCACHE_SPACE VLLM_PLUGINS
vllm.exceptions VLLMValidationError(_,parameter,value)
vllm.logger init_logger(_)
vllm.logger:_VllmLogger warning
vllm.platforms builtin_platform_plugins
vllm.platforms.cpu CpuPlatform
vllm.platforms.cpu:CpuPlatform apply_config_platform_defaults check_and_update_config get_attn_backend_cls import_kernels supported_dtypes update_block_size_for_backend uses_standalone_cpu_model_runner validate_request
vllm.plugins PLATFORM_PLUGINS_GROUP
vllm.sampling_params SamplingParams
vllm.sampling_params:SamplingParams extra_args
vllm.utils.math_utils cdiv(_,_)
vllm.utils.mem_constants GiB_bytes
vllm.v1.attention.backend AttentionBackend AttentionImpl AttentionLayer AttentionMetadata AttentionMetadataBuilder AttentionType CommonAttentionMetadata
vllm.v1.attention.backend:AttentionBackend forward_includes_kv_cache_update get_builder_cls get_impl_cls get_name supported_dtypes supported_kv_cache_layouts
vllm.v1.attention.backend:AttentionImpl forward head_size kv_cache_dtype num_heads scale
vllm.v1.attention.backend:AttentionMetadataBuilder build kv_cache_spec
vllm.v1.attention.backend:AttentionType DECODER
vllm.v1.attention.backend:CommonAttentionMetadata block_table_tensor causal query_start_loc seq_lens
vllm.v1.attention.selector:AttentionSelectorConfig use_batch_invariant use_mla use_mm_prefix use_non_causal use_rswa use_sparse
vllm.v1.kv_cache_interface KVCacheSpec
vllm.v1.kv_cache_interface:KVCacheSpec block_size
vllm.v1.kv_cache_layout KVCacheLayout
vllm.v1.kv_cache_layout:KVCacheLayout LBNHC
vllm.v1.sample.ops.topk_topp_sampler apply_top_k_top_p_pytorch(_,_,_,allow_cpu_sync)
vllm.v1.worker.cpu sampler shm
vllm.v1.worker.cpu.logits_processors LogitsContext LogitsProcRequestState LogitsProcessor
vllm.v1.worker.cpu.logits_processors:LogitsContext expanded_idx_mapping pos
vllm.v1.worker.cpu.logits_processors:LogitsProcRequestState all_token_ids from_request_state(_) max_num_reqs
vllm.v1.worker.cpu.logits_processors:LogitsProcessor add_request apply
vllm.v1.worker.cpu.sampler apply_top_k_top_p
vllm.v1.worker.cpu.sampler:CPUSampler logits_processors
vllm.v1.worker.cpu.standalone_model_runner StandaloneCPUModelRunner
vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner req_states sampler
vllm.v1.worker.cpu_worker CPUWorker
vllm.v1.worker.cpu_worker:CPUWorker compilation_config compile_or_warm_up_model execute_dummy_batch() get_model() init_device load_model model_config model_runner parallel_config vllm_config
vllm.v1.worker.worker_base CompilationTimes
"""

SPEEDUPS = {
    "bodies": """
""",
    "deltas": """
vllm.entrypoints.openai.responses.context SimpleContext
vllm.entrypoints.openai.responses.context:SimpleContext last_output response_parser
vllm.entrypoints.openai.responses.protocol ResponsesRequest
vllm.entrypoints.openai.responses.protocol:ResponseCompletedEvent sequence_number type
vllm.entrypoints.openai.responses.protocol:ResponsesRequest is_include_output_logprobs()
vllm.outputs RequestOutput
""",
    "excerpts": """
vllm.renderers ChatParams
vllm.renderers.hf HfRenderer resolve_chat_template(_,_,_,model_config)
vllm.renderers.hf:HfRenderer get_tokenizer() model_config
vllm.renderers:ChatParams chat_template chat_template_content_format chat_template_kwargs
vllm.v1.engine.async_llm:AsyncLLM renderer
""",
    "hashing": """
vllm.utils.hashing get_hash_fn_by_name(_)
vllm.v1.core kv_cache_utils
vllm.v1.core.kv_cache_utils BlockHash get_request_block_hasher(_,_,_)
vllm.v1.core.kv_cache_utils:hash_block_tokens NONE_HASH
vllm.v1.engine EngineCoreReadyResponse EngineCoreRequest PrefixHashConfig
vllm.v1.engine:EngineCoreReadyResponse prefix_hash_config
vllm.v1.engine:EngineCoreRequest block_hashes cache_salt lora_request mm_features prompt_embeds prompt_token_ids
vllm.v1.engine:PrefixHashConfig hash_algo hash_block_size none_hash num_lookahead_tokens
vllm.v1.request Request
vllm.v1.request:Request block_hashes from_engine_core_request(_,_,_)
""",
    "packing": """
vllm.renderers BaseRenderer
vllm.renderers:BaseRenderer validate_token_ids
vllm.v1.engine EngineCoreRequest
vllm.v1.engine.async_llm:AsyncLLM renderer
vllm.v1.engine:EngineCoreRequest prompt_token_ids
""",
    "plain": """
vllm.entrypoints.generate.base.protocol:StreamOptions continuous_usage_stats
vllm.entrypoints.openai.chat_completion.protocol ChatCompletionRequest
vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest echo logprobs n return_token_ids stream_options
vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat enable_force_include_usage enable_log_outputs enable_per_request_metrics
vllm.outputs RequestOutput
""",
    "runs": """
vllm.entrypoints.generate.base.protocol DeltaMessage(content)
vllm.entrypoints.generate.base.protocol:DeltaMessage content model_copy model_fields_set reasoning role tool_calls
vllm.outputs RequestOutput
vllm.outputs:CompletionOutput finish_reason text token_ids
vllm.outputs:RequestOutput outputs prompt_token_ids
vllm.parser.abstract_parser:Parser parse_delta
""",
    "savings": """
vllm.entrypoints.generate.base.protocol DeltaMessage DeltaToolCall
vllm.entrypoints.openai.chat_completion.protocol ChatCompletionResponseStreamChoice ChatCompletionStreamResponse
vllm.entrypoints.serve.engine.protocol UsageInfo
vllm.v1.metrics.stats RequestStateStats(*)
""",
    "unions": """
""",
    "validation": """
""",
    "waking": """
vllm.v1.engine.output_processor RequestOutputCollector
vllm.v1.engine.output_processor:RequestOutputCollector ready
""",
}
