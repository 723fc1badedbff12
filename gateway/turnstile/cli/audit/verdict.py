"""From scores to advice. Each variant is compared with the template's closer, fact by fact."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import sqrt
from statistics import fmean, stdev

from turnstile.cli.audit.recall import Kind, Variant

_STANDARD_ERRORS = 3
_ROUNDING = 0.1
"""The least difference that counts, however consistent. Rounding in the model can cause a smaller one."""

_TEMPLATE, _NEVER_TOLD = Variant(Kind.TEMPLATE), Variant(Kind.NEVER_TOLD)
_FORGETS = (
    "The model recalls a fact no better than if it had never been told; "
    "check with turnstile inspect that the chat template is its own."
)


class Outcome(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    WITHIN_NOISE = "within noise"


@dataclass(frozen=True, slots=True)
class Result:
    kind: Kind
    token: str | None
    scores: list[float]
    mean: float
    difference: float
    noise: float
    """How large a difference chance could make."""
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Verdict:
    results: list[Result]
    recommendation: str | None
    """A setting, as NAME=VALUE for a shell. None if the scores favour no setting."""
    advice: list[str]


def judge(scores: Sequence[Mapping[Variant, float]], closer: str, *, dropping: bool) -> Verdict:
    """`dropping` says that the server's default is `drop`."""
    results = [_compare(variant, _TEMPLATE, scores) for variant in scores[0]]
    # If no variant beats the control, the model is only guessing, and their ranking means nothing.
    if not any(_compare(variant, _NEVER_TOLD, scores).outcome is Outcome.BETTER for variant in scores[0]):
        return Verdict(results, None, [_FORGETS])
    recommendation, advice = _choose(results, closer, dropping)
    harms = [
        f"One {result.token} left in history harms recall; Turnstile removes it from a resent reply."
        for result in results
        if result.kind is Kind.LEFT_IN and result.outcome is Outcome.WORSE
    ]
    return Verdict(results, recommendation, [advice, *harms])


def _compare(variant: Variant, baseline: Variant, scores: Sequence[Mapping[Variant, float]]) -> Result:
    own = [score[variant] for score in scores]
    differences = [score[variant] - score[baseline] for score in scores]
    difference = fmean(differences)
    noise = max(_STANDARD_ERRORS * stdev(differences) / sqrt(len(differences)), _ROUNDING)
    outcome = Outcome.BETTER if difference > 0 else Outcome.WORSE
    if abs(difference) <= noise:
        outcome = Outcome.WITHIN_NOISE
    return Result(variant.kind, variant.token, own, fmean(own), difference, noise, outcome)


def _choose(results: Sequence[Result], closer: str, dropping: bool) -> tuple[str | None, str]:
    rivals = [result for result in results if result.kind in (Kind.DROP, Kind.LEFT_IN)]
    if winners := [result for result in rivals if result.outcome is Outcome.BETTER]:
        best = max(winners, key=lambda result: result.mean)
        if best.token:
            setting = f"TURNSTILE_PROFILE__CLOSER={shlex.quote(best.token + closer)}"
            return setting, f"The model remembers better with {best.token} left in: set {setting}."
        setting = "TURNSTILE_HISTORY__STOP_WORDS=drop"
        action = "keep" if dropping else "set"
        return setting, f"The model remembers better without the closer: {action} {setting}."
    if any(result.kind is Kind.DROP and result.outcome is Outcome.WORSE for result in rivals):
        setting = "TURNSTILE_HISTORY__STOP_WORDS=template"
        action = "set" if dropping else "keep"
        return setting, f"The model remembers better with the closer: {action} {setting}."
    return None, "No policy is better than another beyond noise, so there is nothing to change."
