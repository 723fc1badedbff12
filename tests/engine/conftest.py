import pytest

from tests.support.apis import CHATS, PATHS


@pytest.fixture(params=PATHS)
def api(request):
    return request.param


@pytest.fixture(params=CHATS)
def chat_api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
