import pytest

from tests.unit.inflight.world import World


@pytest.fixture
def world(tmp_path):
    made = World(tmp_path)
    yield made
    assert not made.close()
