"""Scoring a planted fact on a running server. Every prompt is one that the server itself built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from turnstile.cli.audit.facts import FACTS, Fact
from turnstile.cli.errors import Failure
from turnstile.cli.prefixes import shared_end, shared_start
from turnstile.cli.remote import Remote
from turnstile.history.policy import StopWords, Tokens
from turnstile.history.scenes import chat

_MOST_LEFT_IN = 3
_SMALL_TALK = "I have a question for you."


class Kind(StrEnum):
    TEMPLATE = "template"
    DROP = "drop"
    LEFT_IN = "left_in"
    NEVER_TOLD = "never_told"
    """The control: what a model that remembers nothing would score."""


@dataclass(frozen=True, slots=True)
class Variant:
    """One way to write the first turn into the history."""

    kind: Kind
    token: str | None = None
    """For `LEFT_IN`, the token that stands between the reply and its closer."""


class Recall:
    def __init__(self, remote: Remote, model: str, profile: Mapping[str, Any]) -> None:
        self._remote = remote
        self._model = model
        closer = profile["closer"]["value"]
        strays = [text for text in profile["leftovers"] if text not in closer and self._is_token(text)]
        self._variants = [
            Variant(Kind.TEMPLATE),
            *([Variant(Kind.DROP)] if self._can_drop() else []),
            *(Variant(Kind.LEFT_IN, token) for token in strays[:_MOST_LEFT_IN]),
            Variant(Kind.NEVER_TOLD),
        ]

    def scores(self, fact: Fact) -> dict[Variant, float]:
        """The log-probability of the fact's value as the answer, under each variant."""
        lead, whole = (
            self._ids(_asking(fact, answer)) for answer in (fact.lead, f"{fact.lead} {fact.value}")
        )
        length = len(whole) - shared_start(lead, whole)
        prompts = [self.prompt(fact, variant) for variant in self._variants]
        body = {"model": self._model, "prompt": prompts, "max_tokens": 1, "prompt_logprobs": 0}
        choices = sorted(self._remote.post("/v1/completions", body)["choices"], key=lambda one: one["index"])
        return {
            variant: _logprob_of(prompt[-length:], choice.get("prompt_logprobs"))
            for variant, prompt, choice in zip(self._variants, prompts, choices, strict=True)
        }

    def prompt(self, fact: Fact, variant: Variant) -> list[int]:
        """The conversation's ids, up to the last token of the value."""
        told, reply, question, answer = _asking(fact, f"{fact.lead} {fact.value}")
        if variant.kind is Kind.NEVER_TOLD:
            told = _SMALL_TALK
        if variant.token is None:
            stop_words = StopWords.DROP if variant.kind is Kind.DROP else StopWords.TEMPLATE
            return self._ids([told, reply, question, answer], stop_words)
        # The server would remove the token from a reply, or encode it as plain text. So render the reply
        # with two different last words, and put the token where the two prompts differ.
        one, other = (self._ids([told, f"{reply} {word}", question, answer]) for word in "aI")
        token = self._tokenize(prompt=variant.token)
        return one[: shared_start(one, other)] + token + one[-shared_end(one, other) :]

    def _ids(self, texts: Sequence[str], stop_words: StopWords = StopWords.TEMPLATE) -> list[int]:
        return self._tokenize(
            messages=chat(*texts),
            history={"stop_words": stop_words, "tokens": Tokens.CANONICAL},
            continue_final_message=True,
            add_generation_prompt=False,
        )

    def _tokenize(self, **fields: Any) -> list[int]:
        body = {"model": self._model, "add_special_tokens": False, **fields}
        return list(self._remote.post("/tokenize", body)["tokens"])

    def _is_token(self, text: str) -> bool:
        return len(self._tokenize(prompt=text)) == 1

    def _can_drop(self) -> bool:
        closed = self.prompt(FACTS[0], Variant(Kind.TEMPLATE))
        try:
            return self.prompt(FACTS[0], Variant(Kind.DROP)) != closed
        except Failure:  # The server refuses `drop` for a model that has no text template.
            return False


def _asking(fact: Fact, answer: str) -> list[str]:
    return [fact.statement, fact.reply, fact.question, answer]


def _logprob_of(last: Sequence[int], logprobs: Sequence[Mapping[str, Any]] | None) -> float:
    if not logprobs:
        raise Failure("The server gives no log-probabilities for a prompt, and an audit needs them.")
    places = zip(last, logprobs[-len(last) :], strict=True)
    return float(sum(candidates[str(token)]["logprob"] for token, candidates in places))
