"""What history keeps of a reply.

    stop_words   after the reply, history holds
    template     what the template writes, once
    keep         the caller's stop word too
    drop         no terminator, even where the template writes one

    tokens       the next prompt is
    canonical    the whole transcript, rendered and tokenized
    sampled      the last prompt and the ids as sampled, then the new messages

A choice may be impossible for a request, as `sampled` is for one with media. If the choice came from the
server's settings, the request falls back, and the reason is reported. If the request named it, it gets a 400.

A choice that is possible can still fail while the prompt is built, as when a note has expired. Then the
request falls back even if it named the choice. Under a `strict` policy, every fallback is refused.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from turnstile.errors import Refusal


class StopWords(StrEnum):
    TEMPLATE = "template"
    KEEP = "keep"
    DROP = "drop"


class Tokens(StrEnum):
    CANONICAL = "canonical"
    SAMPLED = "sampled"


class Fallback(StrEnum):
    """Why a prompt was not built under the policy in force."""

    NO_NOTE = "no_note"
    AMBIGUOUS = "ambiguous"
    CHANGED = "changed"
    TEMPLATE = "template"
    TRUNCATED = "truncated"
    CONFLICT = "conflict"
    MEDIA = "media"
    NO_TEXT_TEMPLATE = "no_text_template"
    NO_STORE = "no_store"
    ROUTE = "route"


_CAUSES = {
    Fallback.NO_NOTE: "an earlier reply was edited, was not served under this policy, or its note is gone",
    Fallback.AMBIGUOUS: "several replies match an earlier one; resend it with its reasoning and its ids",
    Fallback.CHANGED: "the tokenizer, the template, its arguments or the tools have changed",
    Fallback.TEMPLATE: "the chat template does not allow it for these messages",
    Fallback.TRUNCATED: "the sampled ids were truncated",
    Fallback.CONFLICT: "`sampled` cannot go with `drop`, and one of them is this server's default",
    Fallback.MEDIA: "the prompt holds media",
    Fallback.NO_TEXT_TEMPLATE: "vLLM renders this model without a text template",
    Fallback.NO_STORE: "this server runs without a store",
    Fallback.ROUTE: "this route has no access to earlier turns",
}

CONFLICT = "`sampled` cannot go with `drop`: it keeps the very terminator that `drop` removes."


@dataclass(frozen=True, slots=True)
class Policy:
    stop_words: StopWords = StopWords.TEMPLATE
    tokens: Tokens = Tokens.CANONICAL
    asked: frozenset[StopWords | Tokens] = frozenset()
    """The choices that the request made itself."""
    strict: bool = field(default=False, compare=False)
    """Whether a fallback is refused."""
    fallback: Fallback | None = field(default=None, compare=False)
    """The first obstacle that has made this policy fall back."""

    @property
    def needs_notes(self) -> bool:
        return self.stop_words is StopWords.KEEP or self.tokens is Tokens.SAMPLED

    def asking(
        self, stop_words: StopWords | None, tokens: Tokens | None, strict: bool | None = None
    ) -> "Policy":
        """This default policy, overridden by a request's choices.

        The result can combine `sampled` with `drop` if the request chose only one of them.
        `facing(Fallback.CONFLICT)` resolves that.
        """
        asked = frozenset(choice for choice in (stop_words, tokens) if choice)
        if asked == {StopWords.DROP, Tokens.SAMPLED}:
            raise Refusal(f"In `history`, {CONFLICT}", "history")
        strict = self.strict if strict is None else strict
        return Policy(stop_words or self.stop_words, tokens or self.tokens, asked, strict)

    def allow(self, fallback: Fallback) -> None:
        """Check that the request may fall back for this reason. Raises `Refusal` if the policy is strict."""
        if self.strict:
            raise Refusal(
                f"`history.strict` forbids falling back, for the reason `{fallback}`: {_CAUSES[fallback]}.",
                "history",
            )

    def facing(self, obstacle: Fallback) -> "Policy":
        """This policy, with each choice that `obstacle` rules out reset to its default.

        Raises `Refusal` instead if the request made that choice itself, or if the policy is strict.
        """
        blocked: set[StopWords | Tokens] = {StopWords.KEEP, Tokens.SAMPLED}
        if obstacle is Fallback.CONFLICT:
            pair: set[StopWords | Tokens] = {StopWords.DROP, Tokens.SAMPLED}
            blocked = pair - self.asked if pair == {self.stop_words, self.tokens} else set()
        elif obstacle in (Fallback.MEDIA, Fallback.NO_TEXT_TEMPLATE):
            blocked.add(StopWords.DROP)
        if blocked.isdisjoint((self.stop_words, self.tokens)):
            return self
        self.allow(obstacle)
        if refused := blocked & self.asked:
            raise Refusal(f"`history` cannot be `{min(refused)}`: {_CAUSES[obstacle]}.", "history")
        return replace(
            self,
            stop_words=StopWords.TEMPLATE if self.stop_words in blocked else self.stop_words,
            tokens=Tokens.CANONICAL if self.tokens in blocked else self.tokens,
            fallback=self.fallback or obstacle,
        )
