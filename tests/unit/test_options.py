import pytest

from turnstile.api.fields import Fields, read
from turnstile.api.options import take_options
from turnstile.errors import Refusal
from turnstile.gateway import Gateway
from turnstile.history.profile import Profile
from turnstile.inflight.turn import Api
from turnstile.model import Model
from turnstile.settings import Settings
from turnstile.vocabulary import Vocabulary


def options_without_a_tokenizer(**body):
    gateway = Gateway(Settings(), Model(["model"], "model", Vocabulary(10), Profile()), None, keyed=False)
    return take_options(body, Api.COMPLETIONS, gateway, guarded=True)


@pytest.mark.parametrize("field", ["stop", "stop_words", "stop_regex"])
def test_with_no_tokenizer_a_stop_in_text_is_refused(field):
    with pytest.raises(Refusal, match=f"`{field}` needs a tokenizer"):
        options_without_a_tokenizer(**{field: "a"})


@pytest.mark.parametrize(
    ("api", "strict"),
    [(Api.CHAT, True), (Api.CHAT_RENDER, True), (Api.TOKENS, False), (Api.INPUT_TOKENS, False)],
)
def test_the_operators_strict_holds_for_any_prompt_that_may_be_sampled_from(api, strict):
    settings = Settings(history={"strict": True})
    gateway = Gateway(settings, Model(["model"], "model", Vocabulary(10), Profile()), None, keyed=False)
    assert take_options({}, api, gateway, guarded=True).policy.strict is strict


def test_with_no_tokenizer_stop_ids_still_work():
    assert options_without_a_tokenizer(stop=[], stop_token_ids=7).stops.ids == (7,)


@pytest.mark.parametrize(
    ("setting", "api", "body", "closes"),
    [
        ("cut", Api.CHAT, {}, False),
        ("cut", Api.MESSAGES, {"loop_in_reasoning": "close"}, True),
        ("close", Api.RESPONSES, {"loop_in_reasoning": None}, True),
        ("close", Api.CHAT, {"loop_in_reasoning": "cut"}, False),
        ("close", Api.CHAT, {"use_beam_search": True}, False),
        ("close", Api.BATCH, {}, False),
        ("close", Api.COMPLETIONS, {"loop_in_reasoning": "cut"}, False),
    ],
)
def test_the_operator_has_looping_thoughts_closed_unless_a_request_differs(setting, api, body, closes):
    settings = Settings(loop_in_reasoning=setting)
    gateway = Gateway(settings, Model(["model"], "model", Vocabulary(10), Profile()), None, keyed=False)
    assert take_options(body, api, gateway, guarded=True).closes_thoughts is closes


def test_a_history_that_is_no_object_is_told_its_keys():
    with pytest.raises(Refusal, match=r"`history` is not valid: .* keys stop_words, tokens, strict"):
        read(Fields, {"history": "keep"})
