import pytest

from tests.support.postgres import Postgres
from tests.support.processes import Valkey
from turnstile.sessions.stores import open_store


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(params=["sqlite", "valkey", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/store.db"
    elif request.param == "postgresql":
        yield request.getfixturevalue("postgres").database()
    else:
        with Valkey(tmp_path) as valkey:
            yield valkey.url


@pytest.fixture
async def store(url):
    opened = await open_store(url)
    yield opened
    await opened.close()
