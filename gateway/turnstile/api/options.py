"""From a request's body to its `Options`, leaving in the body only what vLLM should see."""

from typing import Any

from turnstile.api.counts import check_counts
from turnstile.api.fields import LIST_SPELLINGS, Fields, History, VllmFields, read
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.history.policy import Fallback, Policy
from turnstile.inflight.turn import Api, Options
from turnstile.model import Model
from turnstile.sessions.session import Storage
from turnstile.settings import Settings
from turnstile.stops.patterns import MAX_COST, PatternError, compile_all
from turnstile.stops.spec import Stops

Body = dict[str, Any]

_BUDGETS = ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens")
_MAX_PATTERN_COST = 8 * MAX_COST
_OURS = frozenset(Fields.model_fields)
_NOT_WITH_BEAMS = (
    *(spelling for spellings in LIST_SPELLINGS.values() for spelling in spellings),
    *("max_time", "loop_guard", "no_repeat_ngram_size", "conversation"),
)

_NGRAM_PROCESSOR = "vllm.model_executor.models.ming_v3_asr_logits_processor:NoRepeatNGramLogitsProcessor"


def take_options(body: Body, api: Api, gateway: Gateway, *, guarded: bool) -> Options:
    """Raises `Refusal` for whatever cannot be honoured. `guarded` is false outside `/v1`."""
    fields, theirs = read(Fields, body), read(VllmFields, body)
    settings, model = gateway.settings, gateway.model
    choices = check_counts(body, theirs.n or 1, settings)
    if theirs.use_beam_search:
        for name in _NOT_WITH_BEAMS:
            if getattr(fields, name):
                raise Refusal(f"`{name}` cannot be honoured together with `use_beam_search`.", name)
    if fields.no_repeat_ngram_size and not model.bans_repeated_ngrams:
        raise Refusal(
            f"`no_repeat_ngram_size` needs a server started with --logits-processors {_NGRAM_PROCESSOR}.",
            "no_repeat_ngram_size",
        )
    named = body.get("model")
    options = Options(
        stops=_stops(fields, choices, settings, model),
        policy=_policy(fields.history or History(), api, gateway, guarded, bool(theirs.use_beam_search)),
        storage=_storage(fields, theirs, api, gateway, guarded),
        max_time=min(filter(None, (fields.max_time, settings.max_time)), default=None),
        loop_guard=fields.loop_guard,
        no_repeat_ngram_size=fields.no_repeat_ngram_size or 0,
        truncate=_truncates(fields, api, model),
        model=named if isinstance(named, str) and named and named not in model.names else model.names[0],
        max_tokens=_settle_budget(body, api),
        cache_salt=theirs.cache_salt,
        beam_search=bool(theirs.use_beam_search),
        wants_prompt_text=bool(theirs.return_prompt_text or theirs.enable_response_messages),
    )

    for ours in body.keys() & _OURS:
        if not (ours == "truncation" and api is Api.RESPONSES and fields.truncation):
            del body[ours]
    if options.stops.include:
        body["include_stop_str_in_output"] = True
    return options


def _stops(fields: Fields, choices: int, settings: Settings, model: Model) -> Stops:
    for spelling in LIST_SPELLINGS["stop_token_ids"]:
        for token in getattr(fields, spelling):
            if not 0 <= token < model.vocabulary.size:
                raise Refusal(
                    f"`{spelling}` holds an id outside the vocabulary, 0 to {model.vocabulary.size - 1}.",
                    spelling,
                )
    if not model.vocabulary.has_text:
        for spelling in (*LIST_SPELLINGS["stop"], *LIST_SPELLINGS["stop_regex"]):
            if getattr(fields, spelling):
                raise Refusal(f"`{spelling}` needs a tokenizer, and this server runs without one.", spelling)
    try:
        patterns = compile_all(fields.merged("stop_regex"))
    except PatternError as error:
        raise Refusal(f"A pattern in `stop_regex` {error}.", "stop_regex") from None
    if choices * sum(pattern.cost for pattern in patterns) > _MAX_PATTERN_COST:
        raise Refusal(f"`stop_regex` costs too much to run on {choices} replies at once.", "stop_regex")
    includes = {fields.include_stop_str_in_output, fields.no_stop_trim} - {None}
    if len(includes) > 1:
        raise Refusal("`no_stop_trim` contradicts `include_stop_str_in_output`.", "no_stop_trim")
    return Stops(
        texts=tuple(dict.fromkeys([*fields.merged("stop"), *settings.stop])),
        patterns=patterns + settings.patterns,
        ids=tuple(dict.fromkeys([*fields.merged("stop_token_ids"), *settings.stop_token_ids])),
        include=True in includes,
        in_reasoning=bool(fields.stop_in_reasoning),
    )


def _policy(history: History, api: Api, gateway: Gateway, guarded: bool, beam_search: bool) -> Policy:
    if api is Api.COMPLETIONS:
        if history != History():
            raise Refusal("`history` applies to chats; a raw completion has none.", "history")
        return Policy()
    policy = gateway.settings.policy.asking(history.stop_words, history.tokens)
    if policy == Policy():
        return policy
    for obstacle, present in (
        (Fallback.CONFLICT, True),
        (Fallback.NO_TEXT_TEMPLATE, not gateway.model.has_text_template),
        (Fallback.NO_STORE, gateway.sessions is None),
        (Fallback.ROUTE, not guarded or api is Api.BATCH or beam_search),
    ):
        if present:
            policy = gateway.giving_way(policy, obstacle, api)
    return policy


def _storage(fields: Fields, theirs: VllmFields, api: Api, gateway: Gateway, guarded: bool) -> Storage:
    if fields.conversation:
        if api not in (Api.CHAT, Api.RESPONSES) or not guarded:
            raise Refusal(
                "`conversation` works on /v1/chat/completions and /v1/responses only.", "conversation"
            )
        if (theirs.n or 1) > 1:
            raise Refusal("A conversation holds one reply to each turn, so `n` must be 1.", "n")
    asked: dict[str, object] = {"conversation": fields.conversation}
    if api is Api.RESPONSES:
        asked |= theirs.model_dump(include={"previous_response_id", "background", "store"})
        if fields.conversation and theirs.previous_response_id:
            raise Refusal(
                "`conversation` and `previous_response_id` cannot be used together.", "conversation"
            )
        if theirs.background and theirs.store is False:
            raise Refusal("A `background` response has to be stored.", "background")
    if gateway.sessions is None:
        for name, value in asked.items():
            if value:
                raise Refusal(f"`{name}` needs a store, and this server runs without one.", name)
        return Storage()
    if api is not Api.RESPONSES:
        return Storage(fields.conversation)
    return Storage(
        fields.conversation, theirs.previous_response_id, theirs.store is not False, bool(theirs.background)
    )


def _truncates(fields: Fields, api: Api, model: Model) -> bool:
    if fields.truncation != "auto":
        return False
    if api in (Api.COMPLETIONS, Api.BATCH):
        raise Refusal("`truncation` applies to a single chat; see `truncate_prompt_tokens`.", "truncation")
    if model.is_harmony and api is not Api.RESPONSES:  # There, vLLM's own truncation is left to act.
        raise Refusal("`truncation` is not available for this model.", "truncation")
    return not model.is_harmony


def _settle_budget(body: Body, api: Api) -> int | None:
    """Give the token budget the name that vLLM knows on this API, and leave its validation to vLLM."""
    native = {
        Api.RESPONSES: ("max_output_tokens",),
        Api.COMPLETIONS: ("max_tokens",),
        Api.MESSAGES: ("max_tokens",),
    }
    known = native.get(api, ("max_completion_tokens", "max_tokens"))
    # Of its own two names on chat, vLLM lets the first win.
    given = [(name, body[name]) for name in known if body.get(name) is not None][:1]
    given += [
        (name, budget)
        for name in _BUDGETS
        if name not in known and (budget := body.pop(name, None)) is not None
    ]
    for name, budget in given[1:]:
        if budget != given[0][1]:
            raise Refusal(f"`{name}` contradicts `{given[0][0]}`.", name)
    if given and given[0][0] not in known:
        body[known[0]] = given[0][1]
    return given[0][1] if given and isinstance(given[0][1], int) else None
