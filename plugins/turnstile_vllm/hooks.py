"""Every private part of vLLM that Turnstile hooks or uses, in the order in which a turn meets them.

vLLM's plugin API covers only routes and app state, so each row says why we need a private part. `check` and
`install` read the same table, so a missing part stops the start with that part's name. All the other names of
vLLM's that we use, public or not, are in `names.py`, which is generated from our source. The modules in
`speedups` are optional, so each has a table of its own.

A handler replaces its target. It is called with the original, followed by the target's own arguments. A
handler whose first parameter is `turn` is also given the current turn, and a request that has no turn goes
straight to the original. If that parameter's type is `Turn | None`, the handler runs for every request.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from pkgutil import resolve_name
from types import MethodType
from typing import Any

from turnstile.inflight.turn import Turn, current_turn
from turnstile_vllm import compatibility
from turnstile_vllm.admission import Admission
from turnstile_vllm.calls import Calls
from turnstile_vllm.chats import ChatHooks
from turnstile_vllm.command import Command
from turnstile_vllm.harmony import Harmony
from turnstile_vllm.harmony_events import HarmonyEvents
from turnstile_vllm.harmony_prompts import HarmonyPrompts
from turnstile_vllm.health import EngineHealth
from turnstile_vllm.lifecycle import Lifecycle
from turnstile_vllm.outputs import Outputs
from turnstile_vllm.prefills import Prefills
from turnstile_vllm.prompts import Prompts
from turnstile_vllm.rescue import Rescue
from turnstile_vllm.responses import ResponseHooks
from turnstile_vllm.resuming import Parsers
from turnstile_vllm.tokenizing import Tokenizing
from turnstile_vllm.tracing import Tracing


@dataclass(frozen=True, slots=True)
class Hook:
    target: str
    reads: str
    """The parameters of a function that we rely on, or the attributes of a class's instances."""
    handler: Callable[..., Any] | None
    """None for a part that we only call or read."""
    why: str


_CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"
_RESPONSES = "vllm.entrypoints.openai.responses"
_RENDER_ROUTES = "vllm.entrypoints.scale_out.render.serving:ServingRender"
_RENDERER = "vllm.renderers.base:BaseRenderer"
_ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
_CLIENT = "vllm.v1.engine.core_client:AsyncMPClient"
_MESSAGES = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
_OUTPUTS = "vllm.v1.engine.output_processor:OutputProcessor"
_SCALING = "vllm.entrypoints.serve.elastic_ep.middleware:ScalingMiddleware"

# fmt: off
HOOKS = (
    # The start
    Hook("vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args", "args namespace", Command.parse,
         "We check the flags of every command that starts a server, and refuse those that disable plugins."),
    Hook("vllm.entrypoints.launchers.launcher:create_server_socket", "", Command.listen,
         "We limit the kernel's send buffer, and vLLM has no setting for that socket option."),
    Hook("starlette.datastructures:State",
         "online_renderer openai_serving_chat anthropic_serving_messages openai_serving_responses "
         "serving_render", None,
         "The app's state holds the objects that serve each API."),

    # Opening a turn
    Hook(f"{_CHAT}.create_chat_completion", "request raw_request", ChatHooks.create,
         "We add the stored history after vLLM has validated the request."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._create_responses", "request",
         ResponseHooks.create,
         "We add the stored history, and run a background response on our own store. We hook this inner "
         "method so that vLLM still frees a prefill server's blocks when we refuse the request."),
    Hook(f"{_RENDER_ROUTES}.render_chat_request", "request raw_request", ChatHooks.create,
         "A chat that is only rendered needs the same history as one that is answered."),
    Hook(f"{_RENDER_ROUTES}.render_responses_request", "request", ResponseHooks.create,
         "A response that is only rendered needs its history too."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._check_model", "request", None,
         "Our route that counts tokens must refuse a model that is not served."),
    Hook(f"{_MESSAGES}._build_base_request",
         "anthropic_request openai_messages", Prefills.convert,
         "We continue a last assistant message here, because answering, counting and rendering all call it."),
    Hook(f"{_RESPONSES}.protocol:ResponsesRequest.input_item_parsing", "", None,
         "We convert stored items to vLLM's types with it."),
    Hook("vllm.entrypoints.anthropic.api_router:create_error_response", "message", ChatHooks.error_response,
         "This route catches every exception, and would give our refusals the wrong status."),
    Hook(f"{_CHAT}._get_data_parallel_rank", "raw_request", None,
         "It tells us which engine a refused request was meant for."),
    Hook(f"{_ENGINE}.notify_kv_transfer_request_rejected", "kv_transfer_params data_parallel_rank", None,
         "When we refuse a request that was prefilled on another server, this frees its blocks there."),

    # Building its prompt
    Hook("vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
         "request messages default_template default_template_content_format default_template_kwargs "
         "tool_dicts", Prompts.preprocess,
         "A chat that brings its own prompt ids is never rendered, but its turn still needs a profile."),
    Hook(f"{_RENDERER}.render_messages_async", "messages params", Prompts.render,
         "Every API renders its messages here, so this is where we apply the history policy."),
    Hook(f"{_RENDERER}.render_messages", "messages params", None,
         "We render a short chat directly, which is quicker than waking the renderer's thread."),
    Hook(_RENDERER, "_executor", None,
         "We search and tokenize a long chat in the renderer's thread, in line with other requests' work."),
    Hook(f"{_RENDERER}.tokenize_prompt_async", "prompt params", Tokenizing.tokenize,
         "We supply ids in place of text, before vLLM computes the token budget from the prompt's length."),
    Hook("vllm.renderers.online_renderer:render_for_completion", "messages", HarmonyPrompts.render,
         "A gpt-oss prompt bypasses the hooks above, so we truncate it and leave its prefill open here."),
    Hook("vllm.renderers.online_renderer:OnlineRenderer.render_responses_harmony_messages", "tok_params",
         HarmonyPrompts.render_response,
         "vLLM's own truncation would drop the instructions, and could keep only part of a message."),

    # Admitting it
    Hook(f"{_ENGINE}.add_request", "request_id prompt params reasoning_parser_kwargs", Admission.add_request,
         "We add stop ids after the API has applied its limits, and learn when the engine has the request."),
    Hook(f"{_OUTPUTS}.add_request", "request prompt parent_req request_index queue", Admission.add_choice,
         "We replace each choice's detokenizer with a `Reply`."),
    Hook(f"{_CLIENT}.add_request_async", "request", Admission.send,
         "We let other streams run while hundreds of choices are sent to the engine."),
    Hook("vllm.v1.engine.core_client:DPLBAsyncMPClient.get_core_engine_for_request", "request",
         Admission.route,
         "We record which engine has a choice. vLLM forgets that when the request ends, but a choice whose "
         "thought was closed goes on in a second request."),
    Hook("vllm.v1.engine.logprobs:LogprobsProcessor", "logprobs cumulative_logprob num_logprobs", None,
         "If only a trajectory needs the logprobs, we keep them out of the client's reply."),
    Hook("vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.decode_next", "", None,
         "We decode each token with it, so that our text is the same as vLLM's."),

    # Advancing it
    Hook(f"{_OUTPUTS}.process_outputs", "engine_core_outputs engine_core_timestamp iteration_stats",
         Outputs.process,
         "We must end one choice of several, even unstreamed, and have vLLM count it. A wrapper around "
         "`generate` could do neither."),
    Hook(f"{_CHAT}._make_parser", "request", Parsers.make,
         "We wrap the parser, so that a continued reply is parsed from its start, and a stream gives the "
         "same items as an unstreamed reply."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._make_response_parser", "request", Parsers.make,
         "The Responses API makes its own parser, which needs the same wrappers."),
    Hook("vllm.parser.harmony:HarmonyParser.process_chunk", "token_ids", Harmony.process_chunk,
         "vLLM builds a gpt-oss reply from its ids and not from our text, so we remove the stop here."),
    Hook("vllm.parser.harmony:HarmonyParser.flush", "", Harmony.flush,
         "The last message of a gpt-oss reply comes from here, and may hold the stop."),

    # Closing its looping thought
    Hook(f"{_CLIENT}.add_request_async", "request", None,
         "We send the engine a second request for a choice, without adding it to the output processor."),
    Hook("vllm.v1.engine:EngineCoreRequest",
         "prompt_token_ids prompt_embeds mm_features reasoning_ended reasoning_parser_kwargs", None,
         "The second request is a copy of the first, so it keeps the adapter, salt, priority and media."),
    Hook(f"{_MESSAGES}.messages_full_converter", "generator", ChatHooks.as_message,
         "The conversion to Anthropic's format drops unknown fields, so we add `loop_closed` afterwards."),
    Hook(f"{_MESSAGES}.message_stream_converter", "generator", ChatHooks.as_message_stream,
         "A stream in Anthropic's format needs `loop_closed` too."),

    # Aborting it
    Hook(_ENGINE, "logger_manager", None,
         "We record a reply that we aborted in vLLM's own metrics."),
    Hook(_OUTPUTS, "request_states", None,
         "We look up the choice that an engine output belongs to."),
    Hook(f"{_OUTPUTS}.abort_requests", "request_ids internal", None,
         "We must discard a reply at once, and `AsyncLLM.abort` does nothing until it is awaited."),
    Hook(f"{_CLIENT}.abort_requests_async", "request_ids", Rescue.abort,
         "We abort in the engine a reply that the output processor has already finished. And if a choice's "
         "thought was closed, any abort must also reach its second request."),
    Hook(f"{_ENGINE}.abort", "request_id", Outputs.abort,
         "vLLM also calls this for a request that has failed, which must not count as an operator's abort."),

    # Finishing it
    Hook(f"{_RESPONSES}.context:HarmonyContext.need_builtin_tool_call", "", Calls.is_due,
         "vLLM runs a built-in tool whenever the last message calls one, even if that call was cut."),
    Hook(f"{_RESPONSES}.context:ParsableContext.need_builtin_tool_call", "", Calls.is_due,
         "Models other than gpt-oss use this context, which would also run a cut call."),
    Hook(f"{_RESPONSES}.context:HarmonyContext.call_tool", "", Calls.run,
         "While a built-in tool runs, the engine has no request to abort, so we cancel the tool itself."),
    Hook(f"{_RESPONSES}.context:ParsableContext.call_tool", "", Calls.run,
         "Models other than gpt-oss run their built-in tools here."),
    Hook(f"{_RESPONSES}.serving:emit_tool_action_events", "previous_item", Harmony.browser_events,
         "vLLM parses a search's arguments even if the call was cut, and the error would end the stream."),
    Hook(f"{_RESPONSES}.serving:emit_content_delta_events", "segment", HarmonyEvents.deltas,
         "vLLM also streams a search as an MCP call, which puts every later item at the wrong index."),
    Hook(f"{_RESPONSES}.serving:reuse_streamed_item_ids", "", HarmonyEvents.reuse_ids,
         "Each item must be stored under the id that it was streamed with, so that a reference finds it."),
    Hook("vllm.entrypoints.anthropic.serving:_to_anthropic_stop_reason",
         "finish_reason stop_reason tool_used tool_complete", ChatHooks.anthropic_stop_reason,
         "vLLM treats a call as finished if its arguments are valid JSON, but some parsers complete any "
         "fragment to valid JSON."),

    # Committing it
    Hook(f"{_CHAT}.chat_completion_full_generator", "request", ChatHooks.complete,
         "We commit the reply as vLLM has parsed it for the client."),
    Hook(f"{_CHAT}.chat_completion_stream_generator_raw", "request", ChatHooks.stream,
         "We assemble a streamed reply from its chunks, and commit it before the last one is sent."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses.responses_full_generator", "request",
         ResponseHooks.complete,
         "We commit a response as vLLM has parsed it. A stream's final response is also made here."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses.responses_stream_generator", "request",
         ResponseHooks.stream,
         "We correct a stream's first and last events."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._convert_generation_error_to_streaming_response", "",
         ResponseHooks.generation_error,
         "vLLM fails while it turns an engine error into an event, and the cause is lost."),
    Hook(f"{_RESPONSES}.utils:construct_chat_messages_with_tool_call", "", None,
         "We convert a reply's items to messages exactly as vLLM will when the client resends them."),

    # Tracing it, only if vLLM's tracing is on
    Hook(f"{_SCALING}.__call__", "scope receive send", Tracing.enter,
         "Every request passes here, so we get the caller's trace even if its turn never reaches an engine."),
    Hook(f"{_OUTPUTS}.add_request", "request", Tracing.add_choice,
         "We keep each choice's timings, which vLLM drops when the choice ends."),
    Hook(f"{_OUTPUTS}.do_tracing", "engine_core_output req_state iteration_stats", Tracing.hold_back,
         "We delay a choice's span until its turn has closed, and make it even with no last output."),
    Hook("vllm.v1.engine.output_processor:instrument_manual", "attributes end_time", Tracing.amend,
         "vLLM starts and ends that span in this one call, so our attributes must be added here."),

    # The probes
    Hook(f"{_CLIENT}._call_utility_async", "method engine", EngineHealth.call,
         "Admin calls that pause an engine or block its loop pass here. We also use it to ping one engine "
         "of several."),
    Hook(f"{_ENGINE}.scale_elastic_ep", "", EngineHealth.scale,
         "Scaling blocks the engines too, and vLLM's own flag covers only its last part."),
    Hook(f"{_SCALING}.__call__", "scope receive send", EngineHealth.pass_probes,
         "While scaling, vLLM answers 503 everywhere but `/health`, and a 503 from `/live` restarts the "
         "pod."),

    # The server's end
    Hook(f"{_ENGINE}.shutdown", "timeout", Lifecycle.shutdown,
         "On SIGTERM vLLM stops the engine before the app's shutdown hooks run, so we must drain here."),
    Hook("vllm.entrypoints.cli.serve:wait_for_completion_or_failure", "api_server_manager", Command.supervise,
         "Only the parent process sees that the engine has died, so it must tell the API processes."),
    Hook(f"{_OUTPUTS}.propagate_error", "", None,
         "An API process fails all its streams with it when the engine has died."),
)
# fmt: on


def check(*instances: object) -> None:
    """Raise `StartError` if `faults` finds any."""
    compatibility.require(faults(*instances))


def faults(*instances: object, table: Sequence[Hook] = HOOKS) -> Iterator[str]:
    """Describe each part that is missing or has changed. Attributes are looked up on `instances`."""
    for hook in table:
        try:
            target = resolve_name(hook.target)
        except (ImportError, AttributeError):
            yield f"there is no {hook.target}"
            continue
        for name in hook.reads.split():
            if isinstance(target, type):
                present = all(hasattr(one, name) for one in instances if isinstance(one, target))
            else:
                present = name in inspect.signature(target).parameters
            if not present:
                yield f"{hook.target} has no `{name}`"
        if hook.handler and not compatibility.can_replace(hook.handler, target):
            yield f"{hook.target} has parameters that {hook.handler.__qualname__} does not take"


def install(*parts: object, on: Sequence[object] = (), table: Sequence[Hook] = HOOKS) -> None:
    """Install the hooks whose handlers are methods of `parts`.

    If `on` has instances of a target method's class, the method is replaced on those instances, because a
    subclass may override it. Otherwise it is replaced on the class.
    """
    for hook in table:
        for part in parts:
            if hook.handler and hook.handler in vars(type(part)).values():
                module, _, path = hook.target.partition(":")
                holder, _, name = path.rpartition(".")
                owner = resolve_name(f"{module}:{holder}")
                for patched in [one for one in on if holder and isinstance(one, owner)] or [owner]:
                    setattr(patched, name, hooked(getattr(patched, name), MethodType(hook.handler, part)))


def hooked(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    """A replacement for `original` that calls `handler`, as the top of this module describes."""

    def always(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    def in_a_turn(*args: Any, **kwargs: Any) -> Any:
        turn = current_turn.get()
        return handler(turn, original, *args, **kwargs) if turn else original(*args, **kwargs)

    def in_any_request(*args: Any, **kwargs: Any) -> Any:
        return handler(current_turn.get(), original, *args, **kwargs)

    if (turn := inspect.signature(handler).parameters.get("turn")) is None:
        return update_wrapper(always, original)
    return update_wrapper(in_any_request if turn.annotation == Turn | None else in_a_turn, original)
