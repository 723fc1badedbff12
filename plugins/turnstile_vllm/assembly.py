"""Building the gateway for a loaded model, and hooking it in."""

import logging
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.datastructures import State
from vllm import envs
from vllm.platforms import current_platform
from vllm.renderers import ChatParams
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from turnstile import settings as configuration
from turnstile.errors import StartError
from turnstile.gateway import Gateway
from turnstile.history.profile import Profile
from turnstile.inflight.turn import Turn
from turnstile.launch import vllm_is_untested
from turnstile.model import Model
from turnstile.sessions.stores import Store, open_store
from turnstile.sessions.stores.usage import report_usage
from turnstile.settings import Settings
from turnstile.tasks import keep_running
from turnstile.templates import NO_TEMPLATE
from turnstile.vocabulary import Vocabulary
from turnstile_vllm import checkpoint, counting, hooks
from turnstile_vllm.admission import Admission
from turnstile_vllm.calls import Calls
from turnstile_vllm.chats import ChatHooks
from turnstile_vllm.closing import FindMarker, parsed_marker
from turnstile_vllm.engine import VllmEngine
from turnstile_vllm.escaping import Escaping
from turnstile_vllm.harmony import Harmony, harmony_marker, harmony_thoughts
from turnstile_vllm.harmony_events import HarmonyEvents
from turnstile_vllm.harmony_prompts import HarmonyPrompts
from turnstile_vllm.health import EngineHealth
from turnstile_vllm.lifecycle import Lifecycle
from turnstile_vllm.media import media_fault
from turnstile_vllm.outputs import Outputs
from turnstile_vllm.prefills import Prefills
from turnstile_vllm.prompts import Prompts
from turnstile_vllm.reasoning import parsed_thoughts
from turnstile_vllm.rescue import Rescue
from turnstile_vllm.responses import ResponseHooks
from turnstile_vllm.resuming import Parsers
from turnstile_vllm.speedups import Serving, speed_up_turns
from turnstile_vllm.templates import Templates
from turnstile_vllm.tokenizing import Tokenizing
from turnstile_vllm.tracing import Tracing

logger = logging.getLogger(__name__)


async def assemble(llm: AsyncLLM | None, state: State, args: Namespace) -> Gateway:
    """Build the gateway and install its hooks. `llm` is None on a server that only renders."""
    _log_as_vllm_does()
    if vllm_is_untested():
        logger.warning("Turnstile has not been tested with this vLLM. Try the server with `turnstile check`.")
    settings = configuration.load()
    keyed = any(args.api_key or [envs.VLLM_API_KEY])
    # On a server that generates no text, the gateway provides only its limits, probes and drain.
    no_model = Model([args.model], args.model, Vocabulary(0), Profile())
    if llm is None:
        return Gateway(settings, no_model, None, keyed=keyed)

    health = EngineHealth(llm, settings.stuck_time)
    engine = VllmEngine(llm, health)
    if "generate" in await llm.get_supported_tasks():
        hooks.check(llm, llm.renderer, llm.output_processor, llm.engine_core, state)
        vocabulary = checkpoint.read_vocabulary(llm.renderer.tokenizer, llm.model_config)
        templates = Templates(llm.renderer, vocabulary, settings.profile)
        model = await _describe(state.online_renderer, templates, vocabulary, args, settings)
        # We take over the keep-alive: vLLM's costs a task for every token, and covers only two of the four
        # APIs.
        keep_alive, args.sse_keep_alive_interval = args.sse_keep_alive_interval, 0
        store = await _open_store(settings)
        trace = _hook_tracing(llm) if llm.output_processor.tracing_enabled else None
        gateway = Gateway(
            settings, model, store, keyed=keyed, engine=engine, keep_alive=keep_alive, trace=trace
        )
        if store:
            gateway.spawn(keep_running(partial(report_usage, store)))
        if (model.is_harmony or _reasoning_parser(state.online_renderer)) and not settings.encryption_keys:
            await _share_a_key(gateway, store)
        await _hook_turns(llm, state, gateway, engine, templates)
    else:
        gateway = Gateway(settings, no_model, None, keyed=keyed, engine=engine)

    lifecycle = Lifecycle(llm, gateway, health, state)
    hooks.install(lifecycle, health, on=[llm, llm.engine_core])
    lifecycle.listen()
    health.watch()
    return gateway


async def _describe(
    online: OnlineRenderer, templates: Templates, vocabulary: Vocabulary, args: Namespace, settings: Settings
) -> Model:
    if any(token >= vocabulary.size for token in settings.stop_token_ids):
        raise StartError(
            f"The setting stop_token_ids is wrong: the model's ids end at {vocabulary.size - 1}."
        )
    arguments = {**online.default_chat_template_kwargs, "tokenize": templates.renders_ids}
    params = ChatParams(online.chat_template, online.chat_template_content_format, arguments)
    profile = await templates.profile(params)
    output = await templates.output(params)
    if vocabulary.has_text:
        for line in profile.summary():
            logger.info(line)
        for doubt in profile.doubts if output else [NO_TEMPLATE]:
            logger.warning(doubt)
    return Model(
        names=args.served_model_name or [args.model],
        source=args.model,
        vocabulary=vocabulary,
        profile=profile,
        generates=True,
        has_text_template=output != "ids" and not online.use_harmony,
        is_harmony=online.use_harmony,
        bans_repeated_ngrams=_bans_repeated_ngrams(online.model_config.logits_processors),
        media_fault=partial(media_fault, online.model_config),
    )


async def _hook_turns(
    llm: AsyncLLM, state: State, gateway: Gateway, engine: VllmEngine, templates: Templates
) -> None:
    model, online, chat = gateway.model, state.online_renderer, state.openai_serving_chat
    named = checkpoint.read_eos(llm.renderer.tokenizer, llm.model_config)
    # The engine stops on these ids by itself.
    eos = frozenset([*named["tokenizer"], *named["generation_config"]])
    tokenizing = Tokenizing(llm.renderer, llm.model_config.max_model_len)
    await tokenizing.cache_pieces(model.profile, model.vocabulary, gateway.settings.token_cache_size)
    escaping = Escaping(online, model, gateway.settings.escape_control_tokens)
    parser = _reasoning_parser(online)
    thoughts = harmony_thoughts if model.is_harmony else parsed_thoughts(llm, parser, model.vocabulary.added)
    calls, parsers = Calls(online, eos), Parsers(model.vocabulary.added)

    prompts = Prompts(online, gateway, templates, escaping, tokenizing)
    hooks.install(prompts, tokenizing, on=[online, llm.renderer])
    rescue = Rescue(llm, gateway, _find_marker(llm, model, parser))
    hooks.install(
        Admission(llm, gateway, thoughts, eos, rescue),
        Outputs(llm.output_processor, engine, gateway.inflight, rescue),
        rescue,
        on=[llm, llm.output_processor, llm.engine_core],
    )
    apis = chat, state.anthropic_serving_messages, state.openai_serving_responses
    servings = [*apis, state.serving_render]
    responses = ResponseHooks(model, calls)
    hooks.install(ChatHooks(gateway, calls), responses, parsers, calls, on=servings)
    hooks.install(Prefills())
    count = partial(counting.count, state.openai_serving_responses)
    state.count_input_tokens = hooks.hooked(count, responses.create)
    if model.is_harmony:
        hooks.install(Harmony(), HarmonyPrompts(llm.model_config.max_model_len), on=[online])
        hooks.install(HarmonyEvents(state.openai_serving_responses.tool_server))
    speed_up_turns(Serving(gateway, llm, *apis, prompts))


def _hook_tracing(llm: AsyncLLM) -> Callable[[Turn], None]:
    tracing = Tracing(llm.output_processor)
    hooks.install(tracing, on=[llm.output_processor])
    return tracing.report


def _reasoning_parser(online: OnlineRenderer) -> Any:
    return online.parser.reasoning_parser_cls if online.parser else None


def _find_marker(llm: AsyncLLM, model: Model, parser: Any) -> FindMarker:
    if model.is_harmony:
        return harmony_marker
    new_parser = parser and partial(parser, model_config=llm.model_config)
    return parsed_marker(new_parser, llm.renderer.tokenizer, model.vocabulary)


async def _share_a_key(gateway: Gateway, store: Store | None) -> None:
    """With no `encryption_keys`, the replicas share a key for reasoning through the store."""
    if store is None:
        logger.warning("With neither a store nor encryption_keys, no reasoning has encrypted_content.")
        return
    await gateway.keys.read(store)
    gateway.spawn(keep_running(partial(gateway.keys.follow, store)))


def _bans_repeated_ngrams(processors: list[Any] | None) -> bool:
    loaded = any("NoRepeatNGramLogitsProcessor" in str(processor) for processor in processors or ())
    return loaded or bool(getattr(type(current_platform), "bans_repeated_ngrams", False))


async def _open_store(settings: Settings) -> Store | None:
    if settings.store == "none":
        logger.info("There is no store, so no conversation or response is kept.")
        return None
    store = await open_store(settings.store)
    logger.info(
        "Conversations and responses are kept in %s until they have been idle for %g days.",
        store.location,
        settings.store_ttl / 86400,
    )
    return store


def _log_as_vllm_does() -> None:
    for name in ("turnstile", "turnstile_vllm"):
        logging.getLogger(name).parent = logging.getLogger("vllm")
