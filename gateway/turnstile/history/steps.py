"""The steps of an agent's turn, and what is left of a transcript without some of them.

A step is one reply that called tools, with its reasoning and all of its results. The question that opens
a turn is no step, and neither is the answer that ends it.

A user may also speak between two steps. That can be a new task, which has to outlast the step before it,
or a reminder that the client adds to every result. So of such remarks the newest stay, up to an allowance.
"""

from collections.abc import Iterable, Sequence

from turnstile.history.messages import Message, text_of

Step = list[int]
"""Where its messages stand in the transcript, with any remarks that follow its results."""


def steps_in(messages: Sequence[Message], start: int, end: int) -> list[Step]:
    """Of the turn that runs from `start` to `end`."""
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
            # A result that comes late ties together every step since its call.
            while len(steps) > 1 and called_at.get(message.get("tool_call_id", at), at) < steps[-1][0]:
                steps[-2:] = [steps[-2] + steps[-1]]
    return steps


def remarks_in(messages: Sequence[Message], steps: Iterable[Step], allowance: int) -> set[int]:
    """The newest remark, and as many before it as keep all within `allowance` characters."""
    kept: set[int] = set()
    for at in reversed([at for step in steps for at in step if messages[at]["role"] == "user"]):
        # A message with no text holds the images of a result, which some APIs cannot put in the result.
        if (size := len(text_of(messages[at]))) and (size <= allowance or not kept):
            kept.add(at)
            allowance -= size
    return kept
