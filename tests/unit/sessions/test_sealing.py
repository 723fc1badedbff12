import asyncio

import pytest

from turnstile.errors import Unavailable
from turnstile.gateway import Gateway
from turnstile.history.profile import Profile
from turnstile.model import Model
from turnstile.sessions.sealing import Keys
from turnstile.sessions.stores import Change
from turnstile.settings import Settings
from turnstile.vocabulary import Vocabulary

pytestmark = pytest.mark.anyio

OLD, NEW = "o" * 32, "n" * 32


class Down:
    async def read_folder(self, folder):
        raise Unavailable("It is down.")


async def test_replicas_that_start_together_share_one_key(store):
    replicas = [Keys(()) for _ in range(4)]
    await asyncio.gather(*(keys.read(store) for keys in replicas))
    sealed = replicas[0].seal_for("owner").sealed("Plän.")
    assert [keys.opened(sealed, "owner") for keys in replicas] == ["Plän."] * 4
    assert replicas[0].opened(sealed, "another") is None


async def test_a_key_outlasts_an_outage_and_the_loss_of_the_store(store):
    running, later = Keys(()), Keys(())
    await running.read(store)
    await running.read(Down())
    sealed = running.seal_for("owner").sealed("Plan.")
    await later.read(Down())
    with pytest.raises(Unavailable):
        later.opened(sealed, "owner")
    await store.write([Change("sealing", clear=True)])
    for keys in (running, later):
        await keys.read(store)
    assert later.opened(sealed, "owner") == "Plan."


def test_the_first_of_an_operators_keys_seals_and_all_open():
    old, both, new = Keys([OLD]), Keys([NEW, OLD]), Keys([NEW])
    by_old, by_both = (keys.seal_for("owner").sealed("Plan.") for keys in (old, both))
    assert [keys.opened(by_old, "owner") for keys in (both, new)] == ["Plan.", None]
    assert [keys.opened(by_both, "owner") for keys in (old, new)] == [None, "Plan."]


@pytest.mark.parametrize("keys", [[NEW], []], ids=["an operator's key", "no key"])
def test_without_a_store_only_an_operators_key_seals(keys):
    model = Model(["model"], "model", Vocabulary(10), Profile())
    seal = Gateway(Settings(encryption_keys=keys), model, None, keyed=False).keys.seal_for("owner")
    assert (seal and Keys([NEW]).opened(seal.sealed("Plan."), "owner")) == ("Plan." if keys else None)
