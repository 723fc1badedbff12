"""Loaded into a server, to imitate admin calls that would need a GPU."""

from pathlib import Path

from starlette.responses import Response
from vllm.entrypoints.serve.elastic_ep.middleware import set_scaling_elastic_ep

from tests.support.processes import eventually

FLAGS = ["--worker-extension-cls", f"{__name__}.Slow", "--middleware", f"{__name__}.Scaling"]


class Slow:
    """Worker calls that create the file `gate`, and last until it has been deleted."""

    def update_weights(self, update_info):
        self.hold(update_info["gate"])

    def hold(self, gate):
        Path(gate).touch()
        eventually(lambda: not Path(gate).exists(), 120)


class Scaling:
    """`/scaling/on` and `/scaling/off` set the flag that vLLM holds while it commits a scaling."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if not scope.get("path", "").startswith("/scaling/"):
            return await self.app(scope, receive, send)
        set_scaling_elastic_ep(scope["path"].endswith("/on"))
        return await Response()(scope, receive, send)
