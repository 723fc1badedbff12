"""The steps of an agent's turn, and what is left of a transcript without some of them.

A step is one reply that called tools, with its reasoning and all of its results. The question that opens
a turn is no step, and neither is the answer that ends it.

A user's message between two steps is a *remark*. It can be a new task, which must stay when the step before
it is dropped. It can also be a reminder that the client adds to every result, and those must not fill the
context. So when steps are dropped, their newest remarks stay, up to an allowance.
"""

from collections.abc import Iterable, Sequence

from turnstile.history.messages import Message, text_of

Step = list[int]
"""The indexes of a step's messages in the transcript, including any remarks that follow its results."""


def steps_in(messages: Sequence[Message], start: int, end: int) -> list[Step]:
    """The steps of the turn that runs from index `start` up to `end`."""
    steps: list[Step] = []
    reply: list[int] = []
    called_at: dict[object, int] = {}
    for at in range(start, end):
        message = messages[at]
        if message["role"] == "assistant":
            reply.append(at)
            called_at |= {call.get("id"): at for call in message.get("tool_calls") or ()}
        elif message["role"] in ("tool", "user"):
            if reply and message["role"] == "tool":
                steps.append(reply)
            reply = []
            if steps:
                steps[-1].append(at)
            # If a result answers a call of an earlier step, all the steps since that call become one, so that
            # the call and its result are dropped together.
            while len(steps) > 1 and called_at.get(message.get("tool_call_id", at), at) < steps[-1][0]:
                steps[-2:] = [steps[-2] + steps[-1]]
    return steps


def remarks_in(messages: Sequence[Message], steps: Iterable[Step], allowance: int) -> set[int]:
    """The indexes of the remarks to keep: the newest, and older ones that fit in `allowance` characters."""
    kept: set[int] = set()
    for at in reversed([at for step in steps for at in step if messages[at]["role"] == "user"]):
        # Some APIs cannot put images in a result, so clients send them in a user's message with no text. Such
        # a message is not a remark.
        if (size := len(text_of(messages[at]))) and (size <= allowance or not kept):
            kept.add(at)
            allowance -= size
    return kept
