"""What a request asks of Turnstile."""

from dataclasses import dataclass, field

from turnstile import metrics
from turnstile.apis import Api
from turnstile.history.policy import Fallback, Policy
from turnstile.history.truncation import Window
from turnstile.sessions.session import Storage
from turnstile.stops.spec import Stops


@dataclass(frozen=True, slots=True)
class Options:
    """A request's options, validated and with the operator's defaults filled in."""

    stops: Stops = field(default_factory=Stops)
    policy: Policy = field(default_factory=Policy)
    storage: Storage = field(default_factory=Storage)
    max_time: float | None = None
    loop_guard: bool | None = None
    no_repeat_ngram_size: int = 0
    truncate: bool = False
    model: str = ""
    max_tokens: int | None = None
    cache_salt: str | None = None
    beam_search: bool = False
    wants_prompt_text: bool = False
    disaggregated: bool = False
    """Whether prefill and decode run on separate servers, so that this request is one of two legs."""
    trajectory: str | None = None
    """The id of the trajectory whose base URL the request was sent to."""
    closes_thoughts: bool = False
    """Whether a thought that loops is closed, so that the model can answer."""

    def window(self, context: int) -> Window | None:
        """The room that truncation has to fit the prompt into, if it was asked for."""
        # The prefill leg is not told the reply's budget, and both legs have to drop the same turns.
        return Window(context, None if self.disaggregated else self.max_tokens) if self.truncate else None


def downgrade(policy: Policy, obstacle: Fallback, api: Api) -> Policy:
    """The policy without the parts that `obstacle` makes impossible.

    If those parts came from the server's settings, the request falls back, and the fallback is counted. If
    the request named them, or the policy is strict, this raises `Refusal`.
    """
    possible = policy.facing(obstacle)
    if possible != policy and api.row.generates:
        metrics.history_fallbacks.labels(obstacle).inc()
    return possible
