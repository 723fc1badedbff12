"""Finding the stored item that keeps a prompt from being rendered, so that the client can delete it.

Some items cannot be judged when they are stored: a link dies later, and a request can bring its own template.
vLLM's error does not say which message caused it, so we look for the shortest history that fails in the same
way.
"""

from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from turnstile.errors import Refusal
from turnstile.history.messages import Message
from turnstile.sessions.items import Item, to_messages

_QUESTION = {"role": "user", "content": "Hello"}


async def blame(
    error: Exception, history: Sequence[Item], render: Callable[[Sequence[Message]], Awaitable[object]]
) -> Refusal | None:
    """A refusal that names the item that causes `error`. None if the `history` is not the cause."""
    reported = create_error_response(error).error

    async def fails(length: int) -> bool:
        try:
            await render(_ending_in_a_question(to_messages(history[:length])))
        except Exception as again:  # A template is free to raise anything.
            return create_error_response(again).error == reported
        return False

    passing, failing = 0, len(history)
    if not history or not await fails(failing) or await fails(passing):
        return None
    while failing - passing > 1:
        # A history that ends between a call and its result can fail for that reason alone, so prefer a length
        # that ends with a message.
        lengths = range(passing + 1, failing)
        candidates = [length for length in lengths if history[length - 1]["type"] == "message"] or lengths
        middle = candidates[len(candidates) // 2]
        passing, failing = (passing, middle) if await fails(middle) else (middle, failing)
    return Refusal(
        f"The stored item {history[passing]['id']} cannot be used: {reported.message.rstrip('.')}. "
        "Delete it, or the response that holds it.",
        reported.param,
        HTTPStatus(reported.code),
    )


def _ending_in_a_question(messages: Sequence[Message]) -> Sequence[Message]:
    return messages if messages and messages[-1]["role"] == "user" else [*messages, _QUESTION]
