"""Loaded into a server by `--middleware`, to show how much is rendered and hashed there."""

from starlette.responses import JSONResponse
from transformers import PreTrainedTokenizerBase
from vllm.v1.engine.core_client import AsyncMPClient


class Counting:
    """Adds two routes for tests.

    `/renders` gives the number of messages in each rendering since it was last called. `/hashed` gives how
    many requests were sent to the engine with their block hashes.
    """

    def __init__(self, app):
        self.app, self.lengths, self.hashed = app, [], 0
        render, send = PreTrainedTokenizerBase.apply_chat_template, AsyncMPClient._send_input

        def rendering(tokenizer, conversation, *args, **kwargs):
            self.lengths.append(len(conversation))
            return render(tokenizer, conversation, *args, **kwargs)

        def sending(client, kind, request, *args):
            self.hashed += bool(getattr(request, "block_hashes", None))
            return send(client, kind, request, *args)

        PreTrainedTokenizerBase.apply_chat_template, AsyncMPClient._send_input = rendering, sending

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/renders":
            lengths, self.lengths = self.lengths, []
            return await JSONResponse(lengths)(scope, receive, send)
        if scope.get("path") == "/hashed":
            return await JSONResponse(self.hashed)(scope, receive, send)
        return await self.app(scope, receive, send)
