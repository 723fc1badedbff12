"""What a trajectory takes over from the operator's history policy."""

import pytest

from turnstile.api.fields import History
from turnstile.api.recorded import recorded_policy
from turnstile.settings import Settings


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("default", "recorded"), [("keep", "keep"), ("drop", "template")])
def test_it_is_sampled_and_as_strict_as_the_operator_has_it(default, recorded, strict):
    settings = Settings(history={"stop_words": default, "strict": strict})
    policy = recorded_policy(settings.policy, History(), beam_search=False)
    assert (policy.stop_words, policy.tokens, policy.strict) == (recorded, "sampled", strict)
