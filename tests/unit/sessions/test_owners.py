"""Which requests have the same owner."""

import pytest
from starlette.datastructures import Headers

from turnstile.api.owners import owner_of
from turnstile.gateway import Gateway
from turnstile.history.profile import Profile
from turnstile.model import Model
from turnstile.settings import Settings
from turnstile.vocabulary import Vocabulary

A, B, C = ({"Authorization": f"Bearer {key}"} for key in "abc")
TENANT, TRUSTED = {"X-Tenant": "a"}, {"owner_header": "X-Tenant"}


@pytest.mark.parametrize(
    ("keyed", "settings", "one", "other", "same"),
    [
        (False, {}, A, B, True),
        (False, {}, A, TENANT, True),
        (False, TRUSTED, {}, TENANT, False),
        (True, {}, A, B, False),
        (True, {}, A, A | TENANT, True),
        (True, TRUSTED, A | TENANT, B | TENANT, True),
        (True, TRUSTED, A, B, False),
        (True, TRUSTED, A, A | TENANT, False),
        (True, {"rotated_keys": {"b": "a", "c": "b"}}, A, C, True),
    ],
)
def test_the_owner_is_the_trusted_header_or_else_a_key_that_is_checked(keyed, settings, one, other, same):
    model = Model(["model"], "model", Vocabulary(10), Profile())
    gateway = Gateway(Settings(**settings), model, None, keyed=keyed)
    assert (owner_of(Headers(one), gateway) == owner_of(Headers(other), gateway)) is same
