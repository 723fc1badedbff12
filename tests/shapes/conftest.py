"""Each test here runs on three engines. All schedule asynchronously, and all have a small KV cache.

preempting    every reply is preempted on its way, and resumed
speculating   vLLM's n-gram proposer drafts tokens
two engines   data parallelism
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

from tests.support import shapes
from tests.support.apis import ask, ask_later
from tests.support.processes import eventually
from tests.support.script import say
from tests.support.server import Server


@dataclass
class Shape:
    server: Server
    engines: int = 1
    preempts: bool = False

    @property
    def engine(self):
        """The last one, since the first would get whatever is sent or booked to none in particular."""
        return self.engines - 1

    @property
    def lead(self):
        """The tokens that a reply needs before this shape has had its effect."""
        return shapes.ROOM if self.preempts else 16

    @contextmanager
    def sending(self, script):
        """Send the request within this. Afterwards it is running."""
        if not self.preempts:
            yield
            return
        before = self.server.metric("vllm:num_preemptions_total")
        with shapes.crowded(self.server):
            yield
            shapes.preempted(self.server, script)
        eventually(lambda: self.server.metric("vllm:num_preemptions_total") > before)

    def ask(self, api, script, *, through=None, **fields):
        with self.sending(script):
            answer = ask_later(through or self.server, api, script, **{"max_tokens": 1800, **fields})
        return answer.result()


SHAPES = {
    "preempting": ((), {"preempts": True}),
    "speculating": (shapes.SPECULATING, {}),
    "two engines": (shapes.TWO_ENGINES, {"engines": 2}),
}


@pytest.fixture(scope="session")
def started(request, tmp_path_factory):
    """The servers of the shapes that were selected, all starting at once."""
    specs = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    wanted = {params.get("shape") for params in specs}
    with ExitStack() as running:
        yield {
            name: running.push(shapes.start(tmp_path_factory.mktemp("shape"), *how))
            for name, (how, _) in SHAPES.items()
            if name in wanted
        }


@pytest.fixture(scope="session", params=SHAPES)
def shape(request, started):
    shape = Shape(started[request.param].ready(), **SHAPES[request.param][1])
    for api in ("chat", "completions", "responses", "messages"):  # The first request of a kind is slow.
        ask(shape.server, api, say(), max_tokens=2)
    return shape


@pytest.fixture(autouse=True)
def _the_engines_are_left_empty(shape):
    yield
    gauges = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
    eventually(lambda: not any(map(shape.server.metrics(), gauges)))
