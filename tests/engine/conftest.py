import pytest

from tests.support.apis import CHATS, PATHS
from tests.support.otlp import Trace, receiving


@pytest.fixture(params=PATHS)
def api(request):
    return request.param


@pytest.fixture(params=CHATS)
def chat_api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="module")
def receiver():
    with receiving() as started:
        yield started


@pytest.fixture
def trace(receiver):
    return Trace(receiver)
