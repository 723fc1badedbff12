"""Every private part of vLLM that Turnstile hooks or uses, in the order in which a turn meets them.

vLLM's contract with a plugin covers only routes and app state, so each row says what has no public way.
`check` and `install` read the same table: a start with a part missing fails here, by that part's name.
Every other name of vLLM's that we use, public or not, is in `names.py`, which is derived from the source.
The server can do without the modules in `speedups`, so each of those has a table of its own.

A handler takes the place of its target, and is given the original before the target's own arguments. If
its first parameter is `turn`, it runs only for a request that intake has made a turn of, and is given
that turn. Any other request goes straight to the original, unless the parameter is a `Turn | None`.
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
         "To see the flags of any command that serves, and refuse those with which no plugin is loaded."),
    Hook("vllm.entrypoints.launchers.launcher:create_server_socket", "", Command.listen,
         "To set an option on the listening socket."),
    Hook("starlette.datastructures:State",
         "online_renderer openai_serving_chat anthropic_serving_messages openai_serving_responses "
         "serving_render", None,
         "The objects that serve each API."),

    # Opening a turn
    Hook(f"{_CHAT}.create_chat_completion", "request raw_request", ChatHooks.create,
         "To add a stored history after validation."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._create_responses", "request", ResponseHooks.create,
         "The same, and to run in the background on our store. It is inside vLLM's clean-up of a refusal."),
    Hook(f"{_RENDER_ROUTES}.render_chat_request", "request raw_request", ChatHooks.create,
         "To give a request that is only rendered the same history."),
    Hook(f"{_RENDER_ROUTES}.render_responses_request", "request", ResponseHooks.create,
         "The same."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._check_model", "request", None,
         "To refuse to count for a model that is not served."),
    Hook(f"{_MESSAGES}._build_base_request",
         "anthropic_request openai_messages", Prefills.convert,
         "To continue a last assistant message, whether the request is answered, counted or rendered."),
    Hook(f"{_RESPONSES}.protocol:ResponsesRequest.input_item_parsing", "", None,
         "To turn stored items into vLLM's."),
    Hook("vllm.entrypoints.anthropic.api_router:create_error_response", "message", ChatHooks.error_response,
         "This route catches every exception, and would give a refusal of ours the wrong status."),
    Hook(f"{_CHAT}._get_data_parallel_rank", "raw_request", None,
         "To find the engine that a refused request was meant for."),
    Hook(f"{_ENGINE}.notify_kv_transfer_request_rejected", "kv_transfer_params data_parallel_rank", None,
         "To free a prefill server's blocks when we refuse the decode leg."),

    # Building its prompt
    Hook("vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
         "request messages default_template default_template_content_format default_template_kwargs "
         "tool_dicts", Prompts.preprocess,
         "A chat that brings its prompt's ids is never rendered, and still needs its template's profile."),
    Hook(f"{_RENDERER}.render_messages_async", "messages params", Prompts.render,
         "To edit a transcript and its rendering, on every API at once."),
    Hook(f"{_RENDERER}.render_messages", "messages params", None,
         "To render a short chat without waking vLLM's thread."),
    Hook(_RENDERER, "_executor", None,
         "To search and tokenize a long chat in vLLM's own thread, where others' work queues with it."),
    Hook(f"{_RENDERER}.tokenize_prompt_async", "prompt params", Tokenizing.tokenize,
         "To hand over ids in place of text, before the token budget is computed from them."),
    Hook("vllm.renderers.online_renderer:render_for_completion", "messages", HarmonyPrompts.render,
         "To truncate a gpt-oss prompt, which passes none of the above, and to leave its prefill open."),
    Hook("vllm.renderers.online_renderer:OnlineRenderer.render_responses_harmony_messages", "tok_params",
         HarmonyPrompts.render_response,
         "vLLM's own truncation would cut off the instructions, and cut inside a message."),

    # Admitting it
    Hook(f"{_ENGINE}.add_request", "request_id prompt params reasoning_parser_kwargs", Admission.add_request,
         "To add stop ids after the API's own caps, and to know when the engine has been sent a request."),
    Hook(f"{_OUTPUTS}.add_request", "request prompt parent_req request_index queue", Admission.add_choice,
         "To give each choice a `Reply` in place of its detokenizer."),
    Hook(f"{_CLIENT}.add_request_async", "request", Admission.send,
         "To let other streams run while the engine is sent hundreds of choices."),
    Hook("vllm.v1.engine.core_client:DPLBAsyncMPClient.get_core_engine_for_request", "request",
         Admission.route,
         "To know which engine has a choice. vLLM forgets that when its first request there is over."),
    Hook("vllm.v1.engine.logprobs:LogprobsProcessor", "logprobs cumulative_logprob num_logprobs", None,
         "To keep the logprobs that only a trajectory has asked for out of the reply."),
    Hook("vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.decode_next", "", None,
         "To decode a token just as vLLM would."),

    # Advancing it
    Hook(f"{_OUTPUTS}.process_outputs", "engine_core_outputs engine_core_timestamp iteration_stats",
         Outputs.process,
         "To end one choice of an unstreamed request, and still have it counted: `generate` sees neither."),
    Hook(f"{_CHAT}._make_parser", "request", Parsers.make,
         "To have a continued reply parsed from its start, and a stream parsed as a whole reply is."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._make_response_parser", "request", Parsers.make,
         "The same."),
    Hook("vllm.parser.harmony:HarmonyParser.process_chunk", "token_ids", Harmony.process_chunk,
         "To hide a stop from a reply that is built from its ids."),
    Hook("vllm.parser.harmony:HarmonyParser.flush", "", Harmony.flush,
         "The same, for its last message."),

    # Closing its looping thought
    Hook(f"{_CLIENT}.add_request_async", "request", None,
         "To give the engine a second request for a choice that the output processor has already."),
    Hook("vllm.v1.engine:EngineCoreRequest",
         "prompt_token_ids prompt_embeds mm_features reasoning_ended reasoning_parser_kwargs", None,
         "To make that request from the first, with its adapter, salt, priority and media."),
    Hook(f"{_MESSAGES}.messages_full_converter", "generator", ChatHooks.as_message,
         "To say that a thought was closed: Anthropic's reply takes over no field that it does not know."),
    Hook(f"{_MESSAGES}.message_stream_converter", "generator", ChatHooks.as_message_stream,
         "The same, for a stream."),

    # Aborting it
    Hook(_ENGINE, "logger_manager", None,
         "To have vLLM count a reply that we cut."),
    Hook(_OUTPUTS, "request_states", None,
         "To find a choice from its output."),
    Hook(f"{_OUTPUTS}.abort_requests", "request_ids internal", None,
         "To drop a reply at once; `AsyncLLM.abort` does that only when it is awaited."),
    Hook(f"{_CLIENT}.abort_requests_async", "request_ids", Rescue.abort,
         "To free the engine of a reply that the output processor has finished already, and to have any "
         "abort reach the second request of a choice whose thought was closed."),
    Hook(f"{_ENGINE}.abort", "request_id", Outputs.abort,
         "To tell a request that vLLM gives up after an error from one that its operator aborts."),

    # Finishing it
    Hook(f"{_RESPONSES}.context:HarmonyContext.need_builtin_tool_call", "", Calls.is_due,
         "vLLM runs a built-in tool whenever the last message is addressed to one, whatever ended it."),
    Hook(f"{_RESPONSES}.context:ParsableContext.need_builtin_tool_call", "", Calls.is_due,
         "The same, for other models than gpt-oss."),
    Hook(f"{_RESPONSES}.context:HarmonyContext.call_tool", "", Calls.run,
         "To abort a turn while a tool is running, when the engine has nothing of it."),
    Hook(f"{_RESPONSES}.context:ParsableContext.call_tool", "", Calls.run,
         "The same, for other models than gpt-oss."),
    Hook(f"{_RESPONSES}.serving:emit_tool_action_events", "previous_item", Harmony.browser_events,
         "It parses the arguments of a search that was cut, and would break the stream off."),
    Hook(f"{_RESPONSES}.serving:emit_content_delta_events", "segment", HarmonyEvents.deltas,
         "It streams a search as an MCP call too, which puts every later item at the wrong index."),
    Hook(f"{_RESPONSES}.serving:reuse_streamed_item_ids", "", HarmonyEvents.reuse_ids,
         "To store every item under the id that its stream gave it, so that a reference finds it."),
    Hook("vllm.entrypoints.anthropic.serving:_to_anthropic_stop_reason",
         "finish_reason stop_reason tool_used tool_complete", ChatHooks.anthropic_stop_reason,
         "It takes a call for finished if its arguments are JSON, which some parsers make of any fragment."),

    # Committing it
    Hook(f"{_CHAT}.chat_completion_full_generator", "request", ChatHooks.complete,
         "To see the reply as it was parsed for the client."),
    Hook(f"{_CHAT}.chat_completion_stream_generator_raw", "request", ChatHooks.stream,
         "The same, and to commit before the last chunk."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses.responses_full_generator", "request",
         ResponseHooks.complete,
         "The same. A stream ends through it too."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses.responses_stream_generator", "request",
         ResponseHooks.stream,
         "To correct a stream's first and last events."),
    Hook(f"{_RESPONSES}.serving:OpenAIServingResponses._convert_generation_error_to_streaming_response", "",
         ResponseHooks.generation_error,
         "vLLM fails to make an event of an error in the engine, and loses its cause on the way."),
    Hook(f"{_RESPONSES}.utils:construct_chat_messages_with_tool_call", "", None,
         "To turn a reply's items into messages just as vLLM will when they are resent."),

    # Tracing it, only if vLLM's tracing is on
    Hook(f"{_SCALING}.__call__", "scope receive send", Tracing.enter,
         "To read the caller's trace even if its turn reaches no engine. Every request passes here."),
    Hook(f"{_OUTPUTS}.add_request", "request", Tracing.add_choice,
         "To keep a choice's timings, which vLLM drops with it."),
    Hook(f"{_OUTPUTS}.do_tracing", "engine_core_output req_state iteration_stats", Tracing.hold_back,
         "To make a choice's span once its turn is over, whether or not it had a last output."),
    Hook("vllm.v1.engine.output_processor:instrument_manual", "attributes end_time", Tracing.amend,
         "To add to that span, which vLLM starts and ends in one call."),

    # The probes
    Hook(f"{_CLIENT}._call_utility_async", "method engine", EngineHealth.call,
         "To know when an operator's order pauses an engine or blocks its loop, and to ping one of several."),
    Hook(f"{_ENGINE}.scale_elastic_ep", "", EngineHealth.scale,
         "The same. vLLM's own flag covers only the last part of a scaling."),
    Hook(f"{_SCALING}.__call__", "scope receive send", EngineHealth.pass_probes,
         "While scaling it answers 503 on all but `/health`, and a 503 from `/live` restarts the pod."),

    # The server's end
    Hook(f"{_ENGINE}.shutdown", "timeout", Lifecycle.shutdown,
         "To drain first: on SIGTERM vLLM stops the engine before any shutdown hook of the app runs."),
    Hook("vllm.entrypoints.cli.serve:wait_for_completion_or_failure", "api_server_manager", Command.supervise,
         "To tell the API processes that the engine has died, which only their parent sees."),
    Hook(f"{_OUTPUTS}.propagate_error", "", None,
         "To fail every stream then."),
)
# fmt: on


def check(*instances: object) -> None:
    """Raises `StartError` for any of `faults`."""
    compatibility.require(faults(*instances))


def faults(*instances: object, table: Sequence[Hook] = HOOKS) -> Iterator[str]:
    """The parts that are missing or have changed. Attributes are looked for on `instances`."""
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

    A method is replaced on those of `on` that are instances of its class, since a subclass may override
    it. If there are none, it is replaced on the class.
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
    """`original`, with `handler` in its place."""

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
