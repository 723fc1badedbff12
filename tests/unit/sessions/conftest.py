import pytest

from tests.support.processes import Valkey
from turnstile.sessions.stores import open_store


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", "valkey"])
def url(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/store.db"
    else:
        with Valkey(tmp_path) as valkey:
            yield valkey.url


@pytest.fixture
async def store(url):
    opened = await open_store(url)
    yield opened
    await opened.close()
