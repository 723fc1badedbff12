import json

import pytest

from tests.support.checkpoint import tokenizer
from tests.support.server import KEY, NAME
from turnstile.cli.audit import report
from turnstile.cli.audit.facts import FACTS
from turnstile.cli.audit.recall import Kind, Recall, Variant
from turnstile.cli.audit.verdict import judge
from turnstile.cli.remote import connect

TEMPLATE, DROP, NEVER_TOLD = Variant(Kind.TEMPLATE), Variant(Kind.DROP), Variant(Kind.NEVER_TOLD)
LEFT_IN = Variant(Kind.LEFT_IN, "<|endoftext|>")

USE_DROP, USE_TEMPLATE = "TURNSTILE_HISTORY__STOP_WORDS=drop", "TURNSTILE_HISTORY__STOP_WORDS=template"


def scores(drop=0.0, left_in=0.0, never_told=-9.0, spread=0.2):
    """Eight very different conversations; each variant lies so far from the template's closer."""
    offsets = {DROP: drop, LEFT_IN: left_in, NEVER_TOLD: never_told}
    return [
        {TEMPLATE: -5.0 - n} | {one: -5 - n + offset + spread * (-1) ** n for one, offset in offsets.items()}
        for n in range(8)
    ]


def test_the_real_model_forgets_behind_an_end_of_text_and_needs_no_other_policy(turnstile, real_server):
    ran = turnstile("audit", real_server.url, "--api-key", KEY, "--conversations", 8, "--json")
    assert ran.status == 0, ran.err
    verdict = json.loads(ran.out)
    results = {result["kind"]: result for result in verdict["results"]}
    assert results["left_in"]["token"] == "<|endoftext|>"
    assert results["left_in"]["outcome"] == results["never_told"]["outcome"] == "worse"
    assert -3 < results["template"]["mean"] < 0
    assert abs(results["drop"]["difference"]) < 0.5
    assert verdict["recommendation"] != USE_TEMPLATE


@pytest.mark.parametrize(
    ("variant", "closer"), [(TEMPLATE, "<|im_end|>\n"), (DROP, "\n"), (LEFT_IN, "<|endoftext|><|im_end|>\n")]
)
def test_the_prompts_differ_only_in_what_follows_the_reply(server, variant, closer):
    with connect(server.url, KEY) as remote:
        ids = Recall(remote, NAME, remote.profile()).prompt(FACTS[0], variant)
    assert tokenizer().decode(ids) == (
        "<|im_start|>user\nMy favourite colour is turquoise.<|im_end|>\n"
        f"<|im_start|>assistant\nThank you for telling me.{closer}"
        "<|im_start|>user\nWhat is my favourite colour?<|im_end|>\n"
        "<|im_start|>assistant\nYour favourite colour is turquoise"
    )


@pytest.mark.parametrize(
    ("measured", "recommendation"),
    [
        pytest.param(scores(), None, id="no difference"),
        pytest.param(scores(drop=1, spread=2), None, id="large but noisy"),
        pytest.param(scores(drop=0.05, spread=0), None, id="steady but tiny"),
        pytest.param(scores(drop=1), USE_DROP, id="better without"),
        pytest.param(scores(drop=-1), USE_TEMPLATE, id="worse without"),
        pytest.param(
            scores(drop=1, left_in=2), "TURNSTILE_PROFILE__CLOSER='<|endoftext|></s>'", id="best wins"
        ),
        pytest.param(scores(drop=4, never_told=0), USE_DROP, id="recalls only without"),
        pytest.param(scores(drop=1, never_told=1), None, id="only guesses better"),
    ],
)
def test_a_setting_is_recommended_only_beyond_noise(measured, recommendation):
    assert judge(measured, "</s>", dropping=False).recommendation == recommendation


@pytest.mark.parametrize(
    ("measured", "dropping", "advice"),
    [
        (scores(drop=-1), True, f"set {USE_TEMPLATE}"),
        (scores(drop=-1), False, f"keep {USE_TEMPLATE}"),
        (scores(left_in=-4), False, "One <|endoftext|> left in history harms recall"),
        (scores(left_in=-4), False, "with <|endoftext|> left in -12.50 -4.00 ± 0.23 worse"),
        (scores(never_told=0), False, "no better than if it had never been told"),
    ],
)
def test_the_report_says_what_to_do(capsys, measured, dropping, advice):
    report.show(NAME, judge(measured, "</s>", dropping=dropping))
    assert advice in " ".join(capsys.readouterr().out.split())
