"""Reading a request's `Options` from its body, and leaving in the body only what vLLM should see."""

from dataclasses import replace
from typing import Any

from turnstile.api.counts import check_counts
from turnstile.api.fields import LIST_SPELLINGS, Fields, History, VllmFields, read
from turnstile.api.recorded import recorded_policy
from turnstile.apis import Api
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.history.policy import Fallback, Policy
from turnstile.inflight.options import Options, downgrade
from turnstile.model import Model
from turnstile.sessions.session import Storage
from turnstile.settings import Settings
from turnstile.stops.patterns import MAX_COST, PatternError, compile_all
from turnstile.stops.spec import Stops

Body = dict[str, Any]

_BUDGETS = ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens")
_MAX_PATTERN_COST = 8 * MAX_COST
_OUR_FIELDS = frozenset(Fields.model_fields)
_PROMPT_FIELDS = frozenset({"history", "conversation", "truncation"})
_NOT_WITH_BEAMS = (
    *(spelling for spellings in LIST_SPELLINGS.values() for spelling in spellings),
    *("max_time", "loop_guard", "no_repeat_ngram_size", "conversation"),
)

_NGRAM_PROCESSOR = "vllm.model_executor.models.ming_v3_asr_logits_processor:NoRepeatNGramLogitsProcessor"


def take_options(
    body: Body, api: Api, gateway: Gateway, *, guarded: bool, trajectory: str | None = None
) -> Options:
    """Validate Turnstile's fields and remove them from `body`. Raises `Refusal` if one cannot be honoured.

    `guarded` says that the route is below `/v1`. vLLM checks API keys only there, so a request to any other
    route has no owner, and may not use the store.
    """
    fields, vllm_fields = read(Fields, body), read(VllmFields, body)
    settings, model = gateway.settings, gateway.model
    choices = check_counts(body, vllm_fields.n or 1, settings)
    beam_search = bool(vllm_fields.use_beam_search) and api.row.has_beams
    if vllm_fields.use_beam_search:
        for name in _NOT_WITH_BEAMS:
            if getattr(fields, name):
                raise Refusal(f"`{name}` cannot be honoured together with `use_beam_search`.", name)
    if fields.no_repeat_ngram_size and not model.bans_repeated_ngrams:
        raise Refusal(
            f"`no_repeat_ngram_size` needs a server started with --logits-processors {_NGRAM_PROCESSOR}.",
            "no_repeat_ngram_size",
        )
    history = fields.history or History()
    default = recorded_policy(settings.policy, history, beam_search) if trajectory else settings.policy
    named = body.get("model")
    options = Options(
        stops=_stops(fields, choices, settings, model),
        policy=_policy(default, history, api, gateway, guarded, beam_search),
        storage=_storage(fields, vllm_fields, api, gateway, guarded),
        max_time=min(filter(None, (fields.max_time, settings.max_time)), default=None),
        loop_guard=fields.loop_guard,
        no_repeat_ngram_size=fields.no_repeat_ngram_size or 0,
        truncate=_truncates(fields, api),
        model=named if isinstance(named, str) and named and named not in model.names else model.names[0],
        max_tokens=_settle_budget(body, api, least=vllm_fields.is_prefill),
        cache_salt=vllm_fields.cache_salt,
        beam_search=beam_search,
        wants_prompt_text=bool(vllm_fields.return_prompt_text or vllm_fields.enable_response_messages),
        disaggregated=vllm_fields.is_prefill or vllm_fields.is_decode,
        trajectory=trajectory,
        closes_thoughts=_closes_thoughts(fields, api, settings, bool(vllm_fields.use_beam_search)),
    )

    for ours in body.keys() & (_PROMPT_FIELDS if api.row.renders else _OUR_FIELDS):
        if not (ours == "truncation" and api.row.native_truncation and fields.truncation):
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


def _policy(
    default: Policy, history: History, api: Api, gateway: Gateway, guarded: bool, beam_search: bool
) -> Policy:
    if "history" in api.row.lacks:
        if history != History():
            raise Refusal("`history` applies to chats; a raw completion has none.", "history")
        return Policy()
    # Nothing is sampled from a prompt that is only counted, so the operator's `strict` does not apply to it.
    strict = history.strict if api.row.must_fit else bool(history.strict)
    policy = default.asking(history.stop_words, history.tokens, strict)
    if policy == Policy():
        return policy
    for obstacle, present in (
        (Fallback.CONFLICT, True),
        (Fallback.NO_TEXT_TEMPLATE, not gateway.model.has_text_template),
        (Fallback.NO_STORE, gateway.sessions is None),
        (Fallback.ROUTE, not guarded or not api.row.takes_notes or beam_search),
    ):
        if present:
            policy = downgrade(policy, obstacle, api)
    return policy


def _storage(fields: Fields, vllm_fields: VllmFields, api: Api, gateway: Gateway, guarded: bool) -> Storage:
    if fields.conversation:
        if "conversation" in api.row.lacks or not guarded:
            raise Refusal(
                "`conversation` works on /v1/chat/completions and /v1/responses only.", "conversation"
            )
        if (vllm_fields.n or 1) > 1:
            raise Refusal("A conversation holds one reply to each turn, so `n` must be 1.", "n")
    previous, store, background = None, False, False
    if api.row.is_stored:
        previous = vllm_fields.previous_response_id
        if fields.conversation and previous:
            raise Refusal(
                "`conversation` and `previous_response_id` cannot be used together.", "conversation"
            )
        if vllm_fields.background and vllm_fields.store is False:
            raise Refusal("A `background` response has to be stored.", "background")
        if (
            not vllm_fields.is_prefill
        ):  # The decode leg has the same body, and is the one that stores the turn.
            store = gateway.sessions is not None if vllm_fields.store is None else vllm_fields.store
            background = bool(vllm_fields.background) and api.row.generates
    read_only = vllm_fields.is_prefill or not api.row.generates
    storage = Storage(
        fields.conversation, previous, store, background, read_only, private=vllm_fields.store is False
    )
    if gateway.sessions is None:
        for name in ("conversation", "previous_response_id", "background", "store"):
            if getattr(storage, name):
                raise Refusal(f"`{name}` needs a store, and this server runs without one.", name)
    if storage.writes:
        return replace(storage, keep=(fields.on_disconnect or gateway.settings.on_disconnect) == "keep")
    # A prefill leg or a token count repeats the body of a request that does store, so it is not refused.
    if fields.on_disconnect == "keep" and api.row.generates and not storage.read_only:
        raise Refusal(
            "`on_disconnect` can keep only a turn on a conversation, or a response that is stored.",
            "on_disconnect",
        )
    return storage


def _closes_thoughts(fields: Fields, api: Api, settings: Settings, beams: bool) -> bool:
    possible = "loop_in_reasoning" not in api.row.lacks and not beams
    if fields.loop_in_reasoning == "close" and not possible:
        raise Refusal(
            "`loop_in_reasoning` can close a thought only in a single chat, without `use_beam_search`.",
            "loop_in_reasoning",
        )
    return possible and (fields.loop_in_reasoning or settings.loop_in_reasoning) == "close"


def _truncates(fields: Fields, api: Api) -> bool:
    if fields.truncation != "auto":
        return False
    if "truncation" in api.row.lacks:
        raise Refusal("`truncation` applies to a single chat; see `truncate_prompt_tokens`.", "truncation")
    return True


def _settle_budget(body: Body, api: Api, *, least: bool) -> int | None:
    """Give the token budget the name that vLLM knows on this API, and leave its validation to vLLM.

    Spellings that disagree are refused. With `least`, the smallest wins instead. That is for a prefill leg: a
    proxy makes one by setting the spelling that it knows to 1, and leaves the caller's spelling in the body.
    """
    known = api.row.budget
    given = [(name, body[name]) for name in known if body.get(name) is not None][: None if least else 1]
    given += [
        (name, budget)
        for name in _BUDGETS
        if name not in known and (budget := body.pop(name, None)) is not None
    ]
    if not given:
        return None
    if least and all(isinstance(budget, int) for _, budget in given):
        given = [(known[0], min(budget for _, budget in given))]
    (first, budget), *others = given
    for name, other in others:
        if other != budget:
            raise Refusal(f"`{name}` contradicts `{first}`.", name)
    body[first if first in known else known[0]] = budget
    return budget if isinstance(budget, int) else None
