"""Building the gateway for a loaded model, and hooking it in."""

import logging
from argparse import Namespace
from typing import Any

from starlette.datastructures import State
from vllm import envs
from vllm.platforms import current_platform
from vllm.renderers import ChatParams
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.engine.async_llm import AsyncLLM

from turnstile import settings as configuration
from turnstile.errors import StartError
from turnstile.gateway import Gateway
from turnstile.history.profile import Profile
from turnstile.model import Model
from turnstile.sessions.stores import Store, open_store
from turnstile.settings import Settings
from turnstile.templates import NO_TEMPLATE
from turnstile.vocabulary import Vocabulary
from turnstile_vllm.admission import Admission
from turnstile_vllm.chats import Chats
from turnstile_vllm.checkpoint import read_vocabulary
from turnstile_vllm.harmony import harmony_thoughts, hide_stops
from turnstile_vllm.lifecycle import Lifecycle
from turnstile_vllm.outputs import Outputs
from turnstile_vllm.plain import hook_plain_streams
from turnstile_vllm.prompts import Templates, hook_prompts
from turnstile_vllm.reasoning import parsed_thoughts
from turnstile_vllm.responses import Responses
from turnstile_vllm.savings import save_on_every_token
from turnstile_vllm.seams import require
from turnstile_vllm.tokenizing import Tokenizing

logger = logging.getLogger(__name__)


async def assemble(engine: AsyncLLM | None, state: State, args: Namespace) -> Gateway:
    """`engine` is None on a server that only renders."""
    _log_as_vllm_does()
    settings = configuration.load()
    keyed = any(args.api_key or [envs.VLLM_API_KEY])
    if engine is None or "generate" not in await engine.get_supported_tasks():
        # With no turns to serve, the gateway keeps only its limits, its probes and its drain.
        gateway = Gateway(
            settings, Model([args.model], args.model, Vocabulary(0), Profile()), None, keyed=keyed
        )
    else:
        gateway = await _for_generation(engine, state, args, settings, keyed)
    if engine is not None:
        Lifecycle(engine, gateway, state)
    return gateway


async def _for_generation(
    engine: AsyncLLM, state: State, args: Namespace, settings: Settings, keyed: bool
) -> Gateway:
    require(
        state,
        "online_renderer",
        "openai_serving_chat",
        "anthropic_serving_messages",
        "openai_serving_responses",
    )
    renderer, online, config = engine.renderer, state.online_renderer, engine.model_config
    vocabulary = read_vocabulary(renderer.tokenizer, config)
    if any(token >= vocabulary.size for token in settings.stop_token_ids):
        raise StartError(
            f"The setting stop_token_ids is wrong: the model's ids end at {vocabulary.size - 1}."
        )

    as_ids = is_mistral_tokenizer(renderer.tokenizer) or config.enable_prompt_embeds
    arguments = {**online.default_chat_template_kwargs, "tokenize": as_ids}
    params = ChatParams(online.chat_template, online.chat_template_content_format, arguments)
    templates = Templates(renderer, vocabulary, settings.profile)
    profile = await templates.profile(params)
    output = await templates.output(params)
    if vocabulary.has_text:
        for line in profile.summary():
            logger.info(line)
        for doubt in profile.doubts if output else [NO_TEMPLATE]:
            logger.warning(doubt)

    model = Model(
        names=args.served_model_name or [args.model],
        source=args.model,
        vocabulary=vocabulary,
        profile=profile,
        generates=True,
        has_text_template=output != "ids" and not online.use_harmony,
        is_harmony=online.use_harmony,
        bans_repeated_ngrams=_bans_repeated_ngrams(config.logits_processors),
    )
    gateway = Gateway(settings, model, await _open_store(settings), keyed=keyed)

    # vLLM's own keep-alive costs a task for every token, and covers only two of the four APIs.
    gateway.keep_alive, args.sse_keep_alive_interval = args.sse_keep_alive_interval, 0

    tokenizing = Tokenizing(renderer, config.max_model_len)
    await tokenizing.cache_pieces(profile.leftovers, vocabulary, settings.token_cache_size)
    hook_prompts(renderer, gateway, templates, tokenizing)
    if model.is_harmony:
        hide_stops()
        Admission(engine, gateway, harmony_thoughts)
    else:
        parser = online.parser.reasoning_parser_cls if online.parser else None
        Admission(engine, gateway, parsed_thoughts(engine, parser, vocabulary.added))
    Outputs(engine, gateway)
    save_on_every_token()
    Chats(state.openai_serving_chat, gateway)
    hook_plain_streams(state.openai_serving_chat)
    Chats(state.anthropic_serving_messages, gateway)
    Responses(state.openai_serving_responses, gateway)
    return gateway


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
